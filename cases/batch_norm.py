"""nn.BatchNorm1d, with its running statistics.

The module is put into `.train()` or `.eval()` after it is built.
"""

from typing import Any

import torch
from torch import Tensor

from conformance import DtypeRule, Op, Operand, Profile, Store

from ._sums import cancelling


def inputs(p: Profile) -> dict[str, Operand]:
    x = p.mean + p.std * torch.randn(p.batch, p.channels, *[p.length] * (p.dims - 2))
    x[:, : p.dead_channels] = 0
    operands = {"input": Operand(x)}
    if p.affine:
        operands["weight"] = Operand(1 + 0.5 * torch.randn(p.channels), "parameter")
        operands["bias"] = Operand(0.5 * torch.randn(p.channels), "parameter")
    if p.track_running_stats:
        operands["running_mean"] = Operand(p.mean + 0.5 * p.std * torch.randn(p.channels), "buffer")
        operands["running_var"] = Operand(p.std**2 * (0.5 + torch.rand(p.channels)), "buffer")
    return operands


def reference(
    p: Profile, store: Store, input: Tensor, weight: Any = 1, bias: Any = 0, **running: Tensor
) -> dict[str, Tensor]:
    x = input.movedim(1, -1)
    samples = x.flatten(0, -2)
    mean = store.fp32(samples.mean(0))
    variance = (samples - mean).square().mean(0)
    if running and p.training:
        unbiased = variance * len(samples) / (len(samples) - 1)
        batch = {"running_mean": mean, "running_var": unbiased}
        running = {name: store(old * (1 - p.momentum)) + batch[name] * p.momentum for name, old in running.items()}
    elif running:
        mean, variance = running["running_mean"], running["running_var"]
    unit = (x - mean) * torch.rsqrt(variance + p.eps)
    return {"output": (store(unit) * weight + bias).movedim(-1, 1), **running}


def build_module(kernel: Any, p: Profile) -> Any:
    switched_off = {option: False for option in ("affine", "track_running_stats") if not getattr(p, option)}
    return kernel(p.channels, eps=p.eps, momentum=p.momentum, **switched_off).train(p.training)


OP = Op(
    stock="torch.nn:BatchNorm1d",
    inputs=inputs,
    reference=reference,
    build_module=build_module,
    dtypes=DtypeRule(autocast={"cpu": "input", "cuda": "input", "xla": "fp32", "mps": "fp32"}),
    sizes={"batch": 37, "channels": 48, "length": 5},
    options={"eps": 1e-5, "momentum": 0.1, "affine": True, "track_running_stats": True, "training": True, "dims": 2},
    data={"mean": 0.0, "std": 1.0, "dead_channels": 0},
    size_ranges={"batch": (6, 66000), "channels": (3, 66000), "length": (2, 66000, {"dims": 3, "batch": 2})},
    bench_sizes={
        "small": {"batch": 64, "channels": 256},
        "typical": {"batch": 16, "channels": 256, "length": 200, "dims": 3},
        "large": {"batch": 8, "channels": 512, "length": 500, "dims": 3},
    },
    profiles=[
        Profile("typical"),
        Profile("sequence", batch=7, channels=33, dims=3, rerun=True, finds="the length dimension mishandled"),
        Profile("eval", training=False, rerun=True, finds="the running statistics ignored, or updated, in eval mode"),
        Profile("small_batch", batch=6, momentum=0.7, finds="biased and unbiased variance mixed up, or momentum"),
        Profile("tall", batch=8192, channels=32, mean=1, std=3, upstream_mean=1, finds="sums kept in half precision"),
        cancelling("cancel_batch", batch=8192, channels=16),
        Profile("many_rows", batch=66000, channels=8, finds="a 16-bit count, or sums in half precision"),
        Profile("offset", batch=128, mean=100.2, std=0.5, finds="statistics rounded or cancelled"),
        Profile("offset_eval", mean=100.2, std=0.5, training=False, finds="the running statistics rounded"),
        Profile("large", std=150, finds="squares overflowing fp16"),
        Profile("tiny", std=0.003, finds="eps misplaced, or squares underflowing fp16"),
        Profile(
            "dead_channels", dead_channels=3, eps=1e-8, upstream_scale=1 / 16, finds="eps ignored, or underflowing"
        ),
        Profile("no_affine", affine=False),
        Profile("untracked", track_running_stats=False, training=False),
    ],
)
