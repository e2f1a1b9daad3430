"""torch.optim.AdamW: its weights and state after a few steps, and how far the weights travel over many.

The kernel is a class that is built and stepped as that one is. The profile `state` also judges `exp_avg` and
`exp_avg_sq`, and is skipped if the kernel has other names. One step cannot show that a small update was lost, since the
weight is still the nearest number to the truth, so `small_updates` and `decay` take 200 and judge how far each row has
travelled. Master weights, stochastic rounding and Kahan summation pass.
"""

import copy
from typing import Any

import torch
from torch import Tensor

from conformance import DtypeRule, Op, Profile, Store

_KEPT = 5  # gradients, which further steps repeat
_CURE = "keep fp32 master weights, or use an optimizer with stochastic rounding or Kahan summation"


def inputs(p: Profile) -> dict[str, Tensor]:
    weight = p.weight_mean + p.weight_std * torch.randn(p.rows, p.width)
    gradients = p.scale * (p.mean + p.std * torch.randn(min(p.steps, _KEPT), p.rows, p.width))
    gradients[:, : p.zero_rows] = 0
    return {"weight": weight, "gradients": gradients}


def reference(p: Profile, store: Store, weight: Tensor, gradients: Tensor) -> dict[str, Tensor]:
    start = weight = weight.detach()
    mean = square = torch.zeros_like(weight)
    for step in range(1, p.steps + 1):
        gradient = gradients.detach()[(step - 1) % len(gradients)]
        mean, square = p.beta1 * mean + (1 - p.beta1) * gradient, p.beta2 * square + (1 - p.beta2) * gradient**2
        update = mean / (1 - p.beta1**step) / ((square / (1 - p.beta2**step)).sqrt() + p.eps)
        # Over many steps, a sound optimizer loses nothing by storing its weights. Its state never underflows.
        kept = (lambda value: value) if p.distance else store
        weight = kept(kept(weight * (1 - p.lr * p.weight_decay)) - p.lr * update)
        mean, square = store(mean), stored_in_range(store, square)
    if p.distance:
        # Stochastic rounding is a random walk, whose variance is the distance times the spacing of the numbers.
        miss = store(weight) - weight
        wander = miss + miss.sign() * (4 * miss.abs() * (weight - start).abs()).sqrt()
        return {"distance": (weight + wander - start).mean(-1)}
    return {"new_weight": weight, **({"exp_avg": mean, "exp_avg_sq": square} if p.state else {})}


def stored_in_range(store: Store, square: Tensor) -> Tensor:
    scale = square.clamp(min=1e-30).log2().floor().exp2()
    return store(square / scale) * scale


def call_function(kernel: Any, p: Profile, weight: Tensor, gradients: Tensor) -> dict[str, Tensor]:
    parameter = torch.nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format))
    optimizer = kernel([parameter], lr=p.lr, betas=(p.beta1, p.beta2), eps=p.eps, weight_decay=p.weight_decay)
    for step in range(p.steps):
        # An optimizer may use a gradient as scratch space. This copy keeps its strides.
        parameter.grad = copy.deepcopy(gradients.detach()[step % len(gradients)])
        optimizer.step()
    if p.distance:
        return {"distance": (parameter.detach().float() - weight.detach().float()).mean(-1)}
    state = next(iter(optimizer.state.values())) if p.state else {}
    kept = {name: state[name].float() for name in ("exp_avg", "exp_avg_sq") if p.state}
    return {"new_weight": parameter.detach().float(), **kept}


_LONG: dict[str, Any] = {
    "rows": 32,
    "width": 64,
    "distance": True,
    "weight_mean": 1.4,
    "weight_std": 0.1,
    "beta2": 0.95,
}
OP = Op(
    stock="torch.optim:AdamW",
    inputs=inputs,
    reference=reference,
    call_function=call_function,
    dtypes=DtypeRule(loss=True),  # the state may be wider than the weights
    sizes={"rows": 37, "width": 29, "steps": 1},
    options={"lr": 0.125, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.25, "state": False},
    data={
        "weight_mean": 0.0,
        "weight_std": 1.0,
        "mean": 0.0,
        "std": 1.0,
        "scale": 1.0,
        "zero_rows": 0,
        "distance": False,
    },
    severities={"small_updates": "everyday", "decay": "everyday"},
    size_ranges={"rows": (1, 66000), "width": (2, 131080)},
    profiles=[
        Profile("typical"),
        Profile("state", state=True, rerun=True, may_be_refused=True, finds="the state updated with the wrong betas"),
        Profile(
            "few_steps", steps=5, beta1=0.8, beta2=0.95, finds="betas, or the correction of their bias, misapplied"
        ),
        Profile(
            "large_eps", steps=2, eps=0.25, weight_decay=0.0, finds="eps inside the root, or before the correction"
        ),
        Profile("odd_count", rows=67, width=1031, finds="the last elements of a flat loop, past its last whole vector"),
        Profile("tiny", scale=1e-4, steps=2, finds="the squared gradient or eps underflowing fp16"),
        Profile("large", scale=1000, steps=2, finds="the squared gradient overflowing fp16"),
        Profile("zero_rows", zero_rows=3, finds="eps underflowing fp16, so that no gradient gives 0 / 0"),
        Profile(
            "small_updates",
            **_LONG,
            lr=2e-4,
            steps=200,
            mean=1,
            std=0.1,
            weight_decay=0.0,
            finds=f"updates below half the weights' spacing are rounded away; {_CURE}",
        ),
        Profile(
            "decay",
            **_LONG,
            lr=1e-3,
            steps=200,
            scale=0,
            eps=1e-4,
            weight_decay=0.1,
            finds=f"a decay below half the weights' spacing is rounded away; {_CURE}",
        ),
    ],
)
