"""What conv1d and conv2d share."""

import math
from typing import Any

import torch
from torch import Tensor

from conformance import DtypeRule, Operand, Profile

OPTIONS = {"kernel_size": 3, "stride": 1, "padding": 0, "dilation": 1, "groups": 1, "bias": True}
DATA = {"mean": 0.0, "scale": 1.0, "swings": False}
RULE = DtypeRule(autocast={"cpu": "lower", "cuda": "lower", "xla": "lower"})
PROFILES = [
    Profile("typical"),
    Profile("strided", stride=2, padding=1, bias=False, finds="stride or padding misapplied, or a bias assumed"),
    Profile("dilated", dilation=2, padding=2, batch=1, finds="dilation ignored, or padding that is not zeros"),
    Profile("patches", kernel_size=4, stride=4, finds="the last positions, which no window covers"),
    Profile("pointwise", kernel_size=1, in_channels=33, out_channels=67, finds="a ragged last block of channels"),
    Profile("grouped", groups=2, finds="groups that read each other's channels"),
    Profile("depthwise", groups="depthwise", kernel_size=4, padding=3, rerun=True, finds="a depthwise path's edges"),
    Profile("large", scale=1000, finds="an intermediate value overflowing fp16"),
]


def group_count(p: Profile) -> int:
    return int(p.in_channels if p.groups == "depthwise" else math.gcd(p.groups, p.in_channels, p.out_channels))


def filter_count(p: Profile) -> int:
    return int(p.in_channels if p.groups == "depthwise" else p.out_channels)


def operands(p: Profile, *extent: int) -> dict[str, Operand]:
    least = p.dilation * (p.kernel_size - 1) + 1
    x = p.scale * (p.mean + torch.randn(p.batch, p.in_channels, *[max(each, least) for each in extent]))
    if p.swings:
        x[:, p.in_channels // 2 :] *= -1
    weight = p.mean + torch.randn(filter_count(p), p.in_channels // group_count(p), *[p.kernel_size] * len(extent))
    bias = {"bias": Operand(torch.randn(filter_count(p)), "parameter")} if p.bias else {}
    return {"input": Operand(x), "weight": Operand(weight / weight[0].numel() ** 0.5, "parameter"), **bias}


def reference(p: Profile, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    dims, groups = input.dim() - 2, group_count(p)
    windows = torch.nn.functional.pad(input, [p.padding] * 2 * dims)
    for dim in range(2, 2 + dims):
        windows = windows.unfold(dim, p.dilation * (p.kernel_size - 1) + 1, p.stride)[..., :: p.dilation]
    places = windows.shape[2 : 2 + dims]
    windows = windows.reshape(len(input), groups, weight.shape[1], places.numel(), -1)
    filters = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    output: Tensor = torch.einsum("bgcnk,gock->bngo", windows, filters).flatten(2)
    return (output if bias is None else output + bias).mT.reshape(len(input), -1, *places)


def keywords(p: Profile) -> dict[str, int]:
    chosen = {"stride": p.stride, "dilation": p.dilation, "groups": group_count(p)}
    return {name: value for name, value in chosen.items() if value != 1} | ({"padding": p.padding} if p.padding else {})


def call_function(kernel: Any, p: Profile, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return kernel(input, weight, bias=bias, **keywords(p))


def build_module(kernel: Any, p: Profile) -> Any:
    return kernel(p.in_channels, filter_count(p), p.kernel_size, **keywords(p), **{} if p.bias else {"bias": False})
