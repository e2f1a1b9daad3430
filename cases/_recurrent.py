"""What the recurrent ops share: gate arithmetic, parameters and the loop over layers, directions and steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from conformance import Operand, Profile, Store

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
    return store(emit * tanh(store, cell)), cell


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


class Stack:
    """A stacked, optionally bidirectional recurrent module, such as nn.LSTM."""

    def __init__(self, step: Step, gates: int, states: Sequence[str]) -> None:
        self.step, self.gates, self.states = step, gates, states

    def inputs(self, p: Profile) -> dict[str, Operand]:
        x = p.mean + p.std * torch.randn(p.steps, p.batch, p.features)
        directions = _directions(p)
        operands = {"input": Operand(x.transpose(0, 1).contiguous() if p.batch_first else x)}
        operands |= initial_states(p, self.states, p.num_layers * len(directions))
        for layer in range(p.num_layers):
            for direction in directions:
                features = len(directions) * p.hidden if layer else p.features
                operands |= layer_parameters(p, self.gates, features, f"_l{layer}{direction}")
        return operands

    def reference(self, p: Profile, store: Store, input: Tensor, **tensors: Tensor) -> dict[str, Tensor]:
        x = input.transpose(0, 1) if p.batch_first else input
        valid = (torch.arange(p.steps)[:, None] < _lengths(p))[..., None] if p.packed else None
        zeros = x.new_zeros(2 * p.num_layers, p.batch, p.hidden)
        finals: list[Sequence[Tensor]] = []
        for layer in range(p.num_layers):
            halves = []
            for direction in _directions(p):
                order = [0] if direction else []  # the dimensions to flip
                start = [tensors.get(f"{name}_0", zeros)[len(finals)] for name in self.states]
                weights = weights_of(tensors, f"_l{layer}{direction}")
                mask = None if valid is None else valid.flip(order)
                output, final = scan(self.step, store, x.flip(order), start, weights, mask)
                halves.append(output.flip(order))
                finals.append(final)
            x = torch.cat(halves, -1)
        states = {f"{name}_n": torch.stack([final[i] for final in finals]) for i, name in enumerate(self.states)}
        return {"output": x.transpose(0, 1) if p.batch_first else x, **states}

    def build(self, kernel: Any, p: Profile) -> Any:
        defaults = {"num_layers": 1, "bias": True, "batch_first": False, "bidirectional": False}
        changed = {name: p.settings[name] for name, default in defaults.items() if p.settings[name] != default}
        return kernel(p.features, p.hidden, **changed)

    def call(self, module: Any, p: Profile, input: Tensor, **states: Tensor) -> dict[str, Tensor]:
        start = [tuple(states.values())] if len(states) > 1 else states.values()
        with without_autocast(input):
            x = pack_padded_sequence(input, _lengths(p), p.batch_first, enforce_sorted=False) if p.packed else input
        output, finals = module(x, *start)
        with without_autocast(input):
            output = pad_packed_sequence(output, p.batch_first)[0] if p.packed else output
        finals = finals if len(self.states) > 1 else [finals]
        return {"output": output, **{f"{name}_n": final for name, final in zip(self.states, finals, strict=True)}}


def _directions(p: Profile) -> list[str]:
    return ["", "_reverse"] if p.bidirectional else [""]


def _lengths(p: Profile) -> Tensor:
    """From the full length down to one step, unsorted."""
    return torch.linspace(p.steps, 1, p.batch).long().roll(1)


SIZES = {"steps": 6, "batch": 5, "features": 12, "hidden": 16}
DATA = {"mean": 0.0, "std": 1.0}
STACK_OPTIONS = {
    "num_layers": 1,
    "bias": True,
    "batch_first": False,
    "bidirectional": False,
    "packed": False,
    "initial_state": "none",
}
STACK_PROFILES = [
    Profile("typical"),
    Profile("state_a", initial_state="A", finds="the initial state ignored"),
    Profile("state_b", initial_state="B", finds="the initial state ignored"),
    Profile(
        "stacked", steps=4, num_layers=2, bidirectional=True, initial_state="A", finds="layers or directions mixed up"
    ),
    Profile(
        "batch_first",
        batch=3,
        features=7,
        hidden=33,
        batch_first=True,
        bias=False,
        finds="batch_first ignored, or a ragged last block",
    ),
    Profile("packed", packed=True, bidirectional=True, initial_state="A", finds="padding leaking into the states"),
    Profile("saturated", steps=3, std=30, finds="exp overflowing inside a gate"),
    Profile(
        "long",
        steps=512,
        batch=2,
        mean=0.5,
        upstream_mean=1,
        heavy=True,
        finds="parameter gradients summed over the steps in half precision",
    ),
]
