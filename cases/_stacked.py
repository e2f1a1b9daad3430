"""Stacked, optionally bidirectional recurrent modules, such as nn.LSTM and nn.GRU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from conformance import Operand, Profile, Store

from ._recurrent import Step, initial_states, layer_parameters, scan, weights_of, without_autocast
from ._sums import cancelling


def stack_inputs(p: Profile, gates: int, states: Sequence[str]) -> dict[str, Operand]:
    x = p.mean + p.std * torch.randn(p.steps, p.batch, p.features)
    directions = _directions(p)
    operands = {"input": Operand(x.transpose(0, 1).contiguous() if p.batch_first else x)}
    operands |= initial_states(p, states, p.num_layers * len(directions))
    for layer in range(p.num_layers):
        for direction in directions:
            features = len(directions) * p.hidden if layer else p.features
            operands |= layer_parameters(p, gates, features, f"_l{layer}{direction}")
    return operands


def stack_reference(
    p: Profile, store: Store, step: Step, states: Sequence[str], input: Tensor, **tensors: Tensor
) -> dict[str, Tensor]:
    x = input.transpose(0, 1) if p.batch_first else input
    valid = (torch.arange(p.steps)[:, None] < _lengths(p))[..., None] if p.packed else None
    zeros = x.new_zeros(2 * p.num_layers, x.shape[1], p.hidden)
    finals: list[Sequence[Tensor]] = []
    for layer in range(p.num_layers):
        halves = []
        for direction in _directions(p):
            order = [0] if direction else []  # the dimensions to flip
            start = [tensors.get(f"{name}_0", zeros)[len(finals)] for name in states]
            weights = weights_of(tensors, f"_l{layer}{direction}")
            mask = None if valid is None else valid.flip(order)
            output, final = scan(step, store, x.flip(order), start, weights, mask)
            halves.append(output.flip(order))
            finals.append(final)
        x = torch.cat(halves, -1)
    last = {f"{name}_n": torch.stack([final[i] for final in finals]) for i, name in enumerate(states)}
    return {"output": x.transpose(0, 1) if p.batch_first else x, **last}


def build_stack(kernel: Any, p: Profile) -> Any:
    defaults = {"num_layers": 1, "bias": True, "batch_first": False, "bidirectional": False}
    changed = {name: getattr(p, name) for name, default in defaults.items() if getattr(p, name) != default}
    return kernel(p.features, p.hidden, **changed)


def call_stack(module: Any, p: Profile, states: Sequence[str], input: Tensor, **initial: Tensor) -> dict[str, Tensor]:
    start = [tuple(initial.values())] if len(initial) > 1 else initial.values()
    with without_autocast(input):
        x = pack_padded_sequence(input, _lengths(p), p.batch_first, enforce_sorted=False) if p.packed else input
    output, finals = module(x, *start)
    with without_autocast(input):
        output = pad_packed_sequence(output, p.batch_first)[0] if p.packed else output
    finals = finals if len(states) > 1 else [finals]
    return {"output": output, **{f"{name}_n": final for name, final in zip(states, finals, strict=True)}}


def _directions(p: Profile) -> list[str]:
    return ["", "_reverse"] if p.bidirectional else [""]


def _lengths(p: Profile) -> Tensor:
    """From the full length down to one step, unsorted."""
    return torch.linspace(p.steps, 1, p.batch).long().roll(1)


OPTIONS = {
    "num_layers": 1,
    "bias": True,
    "batch_first": False,
    "bidirectional": False,
    "packed": False,
    "initial_state": "none",
}
BENCH_SIZES = {
    "small": {"batch": 8, "steps": 20, "features": 128, "hidden": 128},
    "typical": {"batch": 16, "steps": 24, "features": 256, "hidden": 512},
    "large": {"batch": 8, "steps": 16, "features": 1024, "hidden": 1024},
}
PROFILES = [
    Profile("typical"),
    Profile("state_a", initial_state="A", finds="the initial state ignored"),
    Profile("state_b", initial_state="B", finds="the initial state ignored"),
    Profile(
        "stacked",
        rerun=True,
        steps=3,
        num_layers=2,
        bidirectional=True,
        initial_state="A",
        finds="layers or directions mixed up",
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
    Profile("one_step", steps=1, batch=1, initial_state="A", finds="a dimension of size one squeezed away"),
    Profile(
        "tall",
        steps=1,
        batch=4096,
        hidden=8,
        initial_state="A",
        upstream_mean=1,
        finds_in_backward="parameter gradients summed over the batch in half precision",
    ),
    Profile(
        "three_layers",
        steps=3,
        batch=3,
        num_layers=3,
        bidirectional=True,
        initial_state="A",
        may_be_refused=True,
        finds="a middle layer given another's weights or states",
    ),
    cancelling("cancel_batch", steps=1, batch=4096, features=4, hidden=4, mean=1, initial_state="A"),
    Profile("saturated", steps=3, std=30, finds="exp overflowing inside a gate"),
    Profile(
        "long",
        steps=512,
        batch=2,
        mean=0.5,
        upstream_mean=1,
        finds_in_backward="parameter gradients summed over the steps in half precision",
    ),
]
