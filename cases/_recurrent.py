"""What the recurrent ops share: gate arithmetic, parameters and the loop over steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from conformance import Operand, Profile, Store

SIZES = {"steps": 6, "batch": 5, "features": 12, "hidden": 16}
SIZE_RANGES: dict[str, Any] = {
    "steps": (1, 512),
    "batch": (2, 66000),
    "features": (2, 8200),
    "hidden": (2, 520, {"steps": 2, "batch": 2}),
}
DATA = {"mean": 0.0, "std": 1.0}
# Fused paths return the autocast dtype; step-by-step ones promote to that of their states.
POLICY: Mapping[str, Literal["promote"]] = {"cpu": "promote", "cuda": "promote", "xla": "promote"}

# From the input's and the hidden state's projections and the old states to the new states, hidden first.
Step = Callable[[Store, Tensor, Tensor, Sequence[Tensor]], Sequence[Tensor]]


def sigmoid(store: Store, x: Tensor) -> Tensor:
    """Kernels keep the rounded output, and take the derivative from it."""
    y = store(torch.sigmoid(x.detach()))
    return y + store(x - x.detach()) * (y * (1 - y))


def tanh(store: Store, x: Tensor) -> Tensor:
    y = store(torch.tanh(x.detach()))
    return y + store(x - x.detach()) * (1 - y * y)


def lstm_step(store: Store, from_input: Tensor, from_hidden: Tensor, states: Sequence[Tensor]) -> Sequence[Tensor]:
    gates = store(from_input + from_hidden)
    admit, forget, _, emit = sigmoid(store, gates).chunk(4, -1)
    candidate = tanh(store, gates.chunk(4, -1)[2])
    cell = store(store(forget * states[1]) + store(admit * candidate))
    return store(emit * tanh(store, cell.clamp(-1e4, 1e4))), cell  # the tanh of an infinite state is 1


def scan(
    step: Step, store: Store, x: Tensor, states: Sequence[Tensor], weights: Sequence[Any], valid: Tensor | None = None
) -> tuple[Tensor, Sequence[Tensor]]:
    """One layer in one direction. A sequence's states stand still on the steps that are not `valid` for it."""
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    outputs, transposed = [], weight_hh.T
    for index, from_input in enumerate(store(x @ weight_ih.T + bias_ih)):
        updated = step(store, from_input, store(states[0] @ transposed + bias_hh), states)
        outputs.append(updated[0] if valid is None else updated[0] * valid[index])
        states = updated if valid is None else [*map(torch.where, [valid[index]] * len(states), updated, states)]
    return torch.stack(outputs), states


def weights_of(tensors: Mapping[str, Tensor], suffix: str = "") -> list[Any]:
    return [tensors.get(name + suffix, 0) for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]


def layer_parameters(p: Profile, gates: int, features: int, suffix: str = "") -> dict[str, Operand]:
    shapes = {"weight_ih": (features,), "weight_hh": (p.hidden,)} | ({"bias_ih": (), "bias_hh": ()} if p.bias else {})
    return {
        name + suffix: Operand((2 * torch.rand(gates * p.hidden, *shape) - 1) / p.hidden**0.5, "parameter")
        for name, shape in shapes.items()
    }


def initial_states(p: Profile, names: Sequence[str], *leading: int) -> dict[str, Operand]:
    if p.initial_state == "none":
        return {}
    return {
        f"{name}_0": Operand(0.5 * torch.randn(*leading, p.batch, p.hidden), dtype=p.initial_state) for name in names
    }


def without_autocast(like: Tensor) -> torch.autocast:
    """For the suite's own packing and stacking, which autocast could recast or refuse."""
    return torch.autocast(like.device.type, enabled=False)
