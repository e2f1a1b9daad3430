"""Rotary position embedding: input * cos + rotate_half(input) * sin. Each angle is in the tables twice.

`input` is batch × heads × positions × size. `cos` and `sin` are positions × size, and have no gradient. As in
transformers, each angle is in both halves of a row, or in two neighbours with `interleaved`.
"""

import torch
from torch import Tensor

from conformance import DtypeRule, Op, Operand, Profile


def inputs(p: Profile) -> dict[str, Operand]:
    pairs = p.head_size // 2
    angles = (p.first_position + torch.arange(p.positions))[:, None] * 10000 ** (-torch.arange(pairs) / pairs)
    # A phase of its own, so that tables that a kernel keeps or works out again are not those that it was given.
    angles = angles + torch.rand(pairs)
    angles = angles.repeat_interleave(2, -1) if p.interleaved else angles.repeat(1, 2)
    return {
        "input": Operand(p.std * torch.randn(p.batch, p.heads, p.positions, 2 * pairs)),
        "cos": Operand(p.gain * angles.cos(), "constant", "B"),
        "sin": Operand(p.gain * angles.sin(), "constant", "B"),
    }


def reference(p: Profile, input: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    shape, dim = ((-1, 2), -1) if p.interleaved else ((2, -1), -2)
    first, second = torch.unflatten(input, -1, shape).unbind(dim)
    return input * cos + torch.stack([-second, first], dim).flatten(-2) * sin


OP = Op(
    stock="conformance.cases.kernels.eager:rope",
    inputs=inputs,
    reference=reference,
    call_function=lambda kernel, p, input, cos, sin: kernel(
        input, cos, sin, **{"interleaved": True} if p.interleaved else {}
    ),
    dtypes=DtypeRule(promotes_with=("cos",)),
    sizes={"batch": 2, "heads": 3, "positions": 19, "head_size": 16},
    options={"interleaved": False},
    data={"first_position": 0, "gain": 1.0, "std": 1.0},
    size_ranges={
        "batch": (1, 66000, {"positions": 1}),
        "heads": (1, 136),
        "positions": (2, 66000),
        "head_size": (4, 520),
    },
    bench_sizes={
        "small": {"batch": 2, "heads": 4, "positions": 128, "head_size": 64},
        "typical": {"batch": 1, "heads": 12, "positions": 1024, "head_size": 64},
        "large": {"batch": 1, "heads": 32, "positions": 512, "head_size": 128},
    },
    profiles=[
        Profile("typical"),
        Profile("interleaved", interleaved=True, rerun=True, finds="halves rotated in the place of neighbours"),
        Profile("odd", heads=5, positions=7, head_size=80, finds="a head size that is no power of two"),
        Profile("one_position", positions=1, first_position=100_000, finds="a dimension of size one squeezed away"),
        Profile("scaled", gain=1.35, finds="tables taken to be of a pure rotation, which YaRN's are not"),
        Profile("large", std=8000, finds="an intermediate value overflowing fp16"),
        Profile("tiny", std=1e-5, finds="small values flushed, or passed through fp16"),
    ],
)
