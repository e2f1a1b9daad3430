"""What softmax, log_softmax and cross_entropy share."""

import torch
from torch import Tensor

from conformance import Profile, Store

from ._sums import cancelling

SIZES = {"rows": 37, "width": 96}
OPTIONS = {"dim": -1, "dims": 2}
DATA = {"mean": 0.0, "std": 2.0, "masked": 0.0, "masked_end": 0.0}
SIZE_RANGES = {"rows": (2, 66000), "width": (4, 262152)}
BENCH_SIZES = {
    "small": {"rows": 256, "width": 1000},
    "typical": {"rows": 32, "width": 32000},
    "large": {"rows": 16, "width": 128256},
}
PROFILES = [
    Profile("typical"),
    Profile("first_dim", dim=0, finds="dim ignored"),
    Profile("middle_dim", rows=7, dim=1, dims=3, rerun=True, finds="dim ignored"),
    Profile("odd", rows=5, width=1031, finds="a ragged last block"),
    Profile("narrow", rows=256, width=3, mean=-120, finds="a maximum that starts at 0, or a block padded with 0"),
    Profile("confident", std=30, finds="exp overflowing, or the log of a probability that underflowed"),
    Profile("offset", mean=100.2, finds="exp overflowing, or logsumexp rounded"),
    Profile("masked", width=2048, rows=5, masked=0.75, finds="-inf turning into NaN"),
    Profile("flat", rows=2, width=70000, std=0.001, upstream_mean=0.5, finds="a row's sum kept in half precision"),
    Profile("many_rows", rows=66000, width=4, finds="a 16-bit row count"),
    Profile(
        "masked_blocks",
        rows=2,
        width=140003,
        masked=0.5,
        masked_end=0.25,
        may_be_refused=True,
        finds="a block that is wholly -inf",
    ),
    Profile("far_below", mean=-60000, std=256, finds="a finite number that stands for minus infinity"),
    Profile("far_above", mean=60000, std=256, finds="scores clamped, or overflowing fp16"),
    cancelling("cancel_width", rows=4, width=8192, std=4),
]


def scores(p: Profile) -> dict[str, Tensor]:
    x = p.mean + p.std * torch.randn(*[3] * (p.dims - 2), p.rows, p.width)
    x[..., : int(p.masked * p.width)] = -torch.inf
    if p.masked_end:
        x[..., -int(p.masked_end * p.width) :] = -torch.inf
    return {"input": x.movedim(-1, p.dim).contiguous()}


def log_probabilities(store: Store, x: Tensor, dim: int) -> Tensor:
    exact = x - store.fp32(x.logsumexp(dim, keepdim=True))
    rounded = store(exact)
    # Backward may take the probabilities from the rounded output. This term is zero, with the gradient that does so.
    finite = x.nan_to_num(neginf=0)
    return rounded + ((finite - finite.detach()) * (exact.exp() - rounded.exp()).detach()).sum(dim, keepdim=True)
