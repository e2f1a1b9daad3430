"""nn.LSTMCell, with its gate order: i, f, g, o. It is called on one step at a time, within one autocast block."""

from typing import Any

import torch
from torch import Tensor

from conformance import DtypeRule, Op, Operand, Profile, Store

from ._recurrent import (
    DATA,
    POLICY,
    SIZE_RANGES,
    SIZES,
    initial_states,
    layer_parameters,
    lstm_step,
    scan,
    weights_of,
    without_autocast,
)
from ._sums import cancelling


def inputs(p: Profile) -> dict[str, Operand]:
    x = Operand(p.mean + p.std * torch.randn(p.steps, p.batch, p.features))
    return {"input": x, **initial_states(p, ("h", "c")), **layer_parameters(p, 4, p.features)}


def reference(p: Profile, store: Store, input: Tensor, **tensors: Tensor) -> dict[str, Tensor]:
    start = [tensors.get(name, input.new_zeros(input.shape[1], p.hidden)) for name in ("h_0", "c_0")]
    every_h, (_, c) = scan(lstm_step, store, input, start, weights_of(tensors))
    return {"h": every_h, "c": c}


def build_module(kernel: Any, p: Profile) -> Any:
    return kernel(p.features, p.hidden) if p.bias else kernel(p.features, p.hidden, bias=False)


def call_module(cell: Any, p: Profile, input: Tensor, **start: Tensor) -> dict[str, Tensor]:
    states, every_h = tuple(start.values()), []
    for index in range(p.steps):
        h, c = states = cell(input[index], states) if states else cell(input[index])
        every_h.append(h)
    with without_autocast(input):
        return {"h": torch.stack(every_h), "c": c}


OP = Op(
    stock="torch.nn:LSTMCell",
    inputs=inputs,
    reference=reference,
    build_module=build_module,
    call_module=call_module,
    dtypes=DtypeRule(autocast=POLICY, promotes_with=("h_0", "c_0")),
    sizes=SIZES | {"steps": 1},
    size_ranges=SIZE_RANGES,
    options={"bias": True, "initial_state": "A"},
    data=DATA,
    bench_sizes={
        "small": {"batch": 16, "features": 128, "hidden": 128},
        "typical": {"batch": 32, "features": 512, "hidden": 512},
        "large": {"batch": 64, "features": 1024, "hidden": 1024},
    },
    profiles=[
        Profile("typical"),
        Profile("no_state", initial_state="none"),
        Profile("state_b", initial_state="B"),
        Profile("odd", batch=3, features=7, hidden=33, bias=False, finds="a ragged last block"),
        Profile("saturated", batch=16, std=30, finds="exp overflowing inside a gate"),
        Profile(
            "tall",
            batch=66000,
            features=2,
            hidden=2,
            upstream_mean=1,
            finds="sums over the batch in half precision, or a 16-bit row count",
        ),
        cancelling("cancel_batch", batch=4096, features=4, hidden=4, mean=1),
        Profile("unrolled", steps=6, initial_state="none", finds="its own states mishandled when fed back"),
        Profile(
            "long",
            steps=512,
            batch=2,
            mean=0.5,
            upstream_mean=1,
            finds_in_backward="parameter gradients summed over the steps in half precision",
        ),
    ],
)
