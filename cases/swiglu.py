"""silu(gate) * up, as in the MLP of Llama."""

import torch
from torch import Tensor

from conformance import Op, Profile

from ._pointwise import BENCH_SIZES, DATA, PROFILES, SIZE_RANGES, SIZES, activations


def inputs(p: Profile) -> dict[str, Tensor]:
    gate = activations(p)
    return {"gate": gate, "up": p.up_std * torch.randn_like(gate)}


def reference(p: Profile, gate: Tensor, up: Tensor) -> Tensor:
    return gate * gate.sigmoid() * up


OP = Op(
    stock="conformance.cases.kernels.eager:swiglu",
    inputs=inputs,
    reference=reference,
    call_function=lambda kernel, p, gate, up: kernel(gate, up),
    floor="stepwise",  # a sound kernel may store silu(gate), and its gradient, in half precision
    sizes=SIZES,
    options={"batch_dims": 1},
    data=DATA | {"up_std": 1.0},
    size_ranges=SIZE_RANGES,
    bench_sizes=BENCH_SIZES,
    profiles=[
        *PROFILES,
        Profile(
            "closed", mean=-200, std=60, up_std=500, finds="gate * up overflowing fp16 before the sigmoid closes it"
        ),
    ],
)
