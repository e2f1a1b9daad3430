"""What the norms over rows share: their inputs and most of their profiles."""

import torch

from conformance import Operand, Profile

from ._sums import HALF_SUMS, cancelling

SIZES = {"rows": 37, "width": 96}
OPTIONS = {"eps": 1e-5, "elementwise_affine": True, "dims": 1, "batch_dims": 1}
SIZE_RANGES = {"rows": (3, 66000), "width": (8, 131080)}
DATA = {"mean": 0.0, "std": 1.0, "zero_rows": 0, "zero_share": 0.0}
BENCH_SIZES = {
    "small": {"rows": 128, "width": 256},
    "typical": {"rows": 1024, "width": 768},
    "large": {"rows": 512, "width": 4096},
}
PROFILES = [
    Profile("typical"),
    Profile("batched", rows=7, batch_dims=2, rerun=True, finds="an input with more than two dimensions mishandled"),
    Profile("one_row", rows=1, finds="a dimension of size one squeezed away"),
    Profile("unbatched", rows=1, batch_dims=0, finds="an input with no batch dimension mishandled"),
    Profile("narrow", rows=256, width=8, finds="dividing by width - 1, or a row shorter than a block"),
    Profile("odd", rows=13, width=1031, finds="a ragged last block"),
    Profile("wide", rows=4, width=16384, mean=1, std=3, finds="row statistics summed in half precision"),
    Profile("tall", rows=8192, width=32, mean=1, upstream_mean=1, finds_in_backward=HALF_SUMS),
    cancelling("cancel_rows", rows=8192, width=16, mean=1),
    Profile("many_rows", rows=66000, width=8, finds="a 16-bit row count, or sums in half precision"),
    Profile("offset", rows=32, width=256, mean=100.2, std=0.5, finds="statistics rounded or cancelled"),
    Profile(
        "offset_wide", rows=3, width=16384, mean=100.2, std=0.5, may_be_refused=True, finds="statistics that cancel"
    ),
    Profile("large", std=300, finds="squares overflowing fp16"),
    Profile("tiny", std=0.003, finds="eps misplaced, or squares underflowing fp16"),
    Profile("zero_rows", zero_rows=3, eps=1e-8, upstream_scale=1 / 16, finds="eps ignored, or underflowing fp16"),
    Profile("zero_blocks", rows=3, width=16384, zero_share=0.75, may_be_refused=True, finds="a block of zeros"),
    Profile("no_affine", elementwise_affine=False, eps=1e-2, rerun=True, finds="eps ignored, or a weight assumed"),
    Profile("two_dims", width=20, dims=2, finds="only the last dimension normalised"),
]


def shape(p: Profile) -> tuple[int, ...]:
    """The normalised dimensions."""
    return (*[3] * (p.dims - 1), p.width)


def rows_of(p: Profile, *row: int) -> torch.Tensor:
    batch = (*[2] * (p.batch_dims - 1), p.rows) if p.batch_dims else ()
    x: torch.Tensor = p.mean + p.std * torch.randn(*batch, *row)
    x[: p.zero_rows] = 0
    if p.zero_share:
        x[..., : int(p.zero_share * p.width)] = 0
    return x


def input_and_weight(p: Profile) -> dict[str, Operand]:
    x = rows_of(p, *shape(p))
    weight = {"weight": Operand(1 + 0.5 * torch.randn(shape(p)), "parameter")} if p.elementwise_affine else {}
    return {"input": Operand(x), **weight}
