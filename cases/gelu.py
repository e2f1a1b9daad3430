"""torch.nn.functional.gelu, or nn.GELU."""

import math

from torch import Tensor

from conformance import Op, Profile

from ._pointwise import BENCH_SIZES, DATA, PROFILES, SIZE_RANGES, SIZES, activations


def reference(p: Profile, input: Tensor) -> Tensor:
    if p.approximate == "tanh":
        return input * (1 + (math.sqrt(2 / math.pi) * (input + 0.044715 * input**3)).tanh()) / 2
    return input * (1 + (input / math.sqrt(2)).erf()) / 2


def keywords(p: Profile) -> dict[str, str]:
    return {"approximate": p.approximate} if p.approximate != "none" else {}


OP = Op(
    stock="torch.nn.functional:gelu",
    inputs=lambda p: {"input": activations(p)},
    reference=reference,
    call_function=lambda kernel, p, input: kernel(input, **keywords(p)),
    build_module=lambda kernel, p: kernel(**keywords(p)),
    sizes=SIZES,
    options={"approximate": "none", "batch_dims": 1},
    data=DATA,
    size_ranges=SIZE_RANGES,
    bench_sizes=BENCH_SIZES,
    profiles=[
        *PROFILES,
        Profile("tanh", approximate="tanh", rerun=True, finds="approximate ignored, or a constant that is off"),
        Profile("tanh_negative", approximate="tanh", mean=-3, std=0.5, finds="1 + tanh taken in half precision"),
        Profile("tanh_large", approximate="tanh", std=300, finds="the cube overflowing fp16, or exp inside tanh"),
    ],
)
