"""torch.nn.functional.group_norm, or nn.GroupNorm."""

from typing import Any

import torch
from torch import Tensor

from conformance import DtypeRule, Op, Operand, Profile

from ._sums import HALF_SUMS, cancelling


def inputs(p: Profile) -> dict[str, Operand]:
    channels = p.groups * p.group_size
    x = p.mean + p.std * torch.randn(p.batch, channels, *[3, p.length][4 - p.dims :])
    x[: p.zero_rows] = 0
    operands = {"input": Operand(x)}
    if p.affine:
        operands["weight"] = Operand(1 + 0.5 * torch.randn(channels), "parameter")
        operands["bias"] = Operand(0.5 * torch.randn(channels), "parameter")
    return operands


def reference(p: Profile, input: Tensor, weight: Tensor | float = 1, bias: Tensor | float = 0) -> Tensor:
    groups = input.reshape(len(input), p.groups, -1)
    centred = groups - groups.mean(-1, keepdim=True)
    unit = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + p.eps)
    return (unit.view(input.shape).movedim(1, -1) * weight + bias).movedim(-1, 1)


def call_function(kernel: Any, p: Profile, input: Tensor, weight: Any = None, bias: Any = None) -> Any:
    return kernel(input, p.groups, weight=weight, bias=bias, eps=p.eps)


def build_module(kernel: Any, p: Profile) -> Any:
    return kernel(p.groups, p.groups * p.group_size, eps=p.eps, **{} if p.affine else {"affine": False})


OP = Op(
    stock="torch.nn.functional:group_norm",
    inputs=inputs,
    reference=reference,
    call_function=call_function,
    build_module=build_module,
    dtypes=DtypeRule(autocast={"cpu": "input", "cuda": "fp32", "xla": "input"}),
    sizes={"batch": 5, "groups": 4, "group_size": 6, "length": 19},
    options={"eps": 1e-5, "affine": True, "dims": 3},
    data={"mean": 0.0, "std": 1.0, "zero_rows": 0},
    size_ranges={
        "batch": (2, 66000, {"groups": 1, "group_size": 2, "length": 3}),
        "groups": (2, 136),
        "group_size": (2, 1031, {"batch": 2, "groups": 2, "length": 4}),
        "length": (4, 66000, {"batch": 1, "groups": 2, "group_size": 2}),
    },
    bench_sizes={
        "small": {"batch": 8, "groups": 8, "group_size": 8, "length": 256},
        "typical": {"batch": 2, "groups": 32, "group_size": 10, "length": 1024},
        "large": {"batch": 1, "groups": 32, "group_size": 4, "length": 16384},
    },
    profiles=[
        Profile("typical"),
        Profile("image", length=7, dims=4, rerun=True, finds="an input with four dimensions mishandled"),
        Profile("no_length", batch=37, group_size=16, dims=2, finds="an input with two dimensions mishandled"),
        Profile("one_group", batch=1, groups=1, group_size=33, finds="a dimension of size one squeezed away"),
        Profile("instance", groups=33, group_size=1, finds="groups of one channel mishandled"),
        Profile(
            "wide",
            batch=2,
            groups=2,
            group_size=2,
            length=8192,
            mean=1,
            std=3,
            upstream_mean=1,
            finds="statistics or gradients summed in half precision",
        ),
        Profile("tall", batch=8192, groups=2, group_size=2, length=4, upstream_mean=1, finds_in_backward=HALF_SUMS),
        cancelling("cancel_batch", batch=4096, groups=2, group_size=2, length=4),
        cancelling("cancel_length", batch=1, groups=2, group_size=2, length=16384),
        Profile("offset", mean=100.2, std=0.5, finds="statistics rounded or cancelled"),
        Profile("large", std=300, finds="squares overflowing fp16"),
        Profile("tiny", std=0.003, finds="eps misplaced, or squares underflowing fp16"),
        Profile("zero_rows", zero_rows=2, eps=1e-8, upstream_scale=1 / 16, finds="eps ignored, or underflowing fp16"),
        Profile("no_affine", affine=False, eps=1e-2, finds="eps ignored, or a weight assumed"),
    ],
)
