"""What gelu and swiglu share."""

import torch
from torch import Tensor

from conformance import Profile

SIZES = {"rows": 37, "width": 96}
DATA = {"mean": 0.0, "std": 2.0, "zero_share": 0.0}
SIZE_RANGES = {"rows": (1, 66000), "width": (2, 131080)}
BENCH_SIZES = {
    "small": {"rows": 128, "width": 1024},
    "typical": {"rows": 512, "width": 3072},
    "large": {"rows": 128, "width": 14336},
}
PROFILES = [
    Profile("typical"),
    Profile("batched", rows=7, batch_dims=2, finds="an input with more than two dimensions mishandled"),
    Profile("unbatched", batch_dims=0, finds="an input with no batch dimension mishandled"),
    Profile("odd", rows=3, width=1031, finds="a ragged last block"),
    Profile("odd_count", rows=67, width=1031, finds="the last elements of a flat loop, past its last whole vector"),
    Profile(
        "negative", mean=-3.5, std=0.5, finds="small results lost, in a sum with 1 that is taken in half precision"
    ),
    Profile("saturated", std=30, finds="exp or a cube overflowing"),
    Profile("large", std=300, finds="an intermediate value overflowing fp16"),
    Profile("tiny", std=0.003, finds="small values flushed, or a formula that cancels near zero"),
    Profile("zeros", zero_share=0.5, finds="a division by the input"),
]


def activations(p: Profile) -> Tensor:
    batch = (*[2] * (p.batch_dims - 1), p.rows) if p.batch_dims else ()
    x: Tensor = p.mean + p.std * torch.randn(*batch, p.width)
    x[..., : int(p.zero_share * p.width)] = 0
    return x
