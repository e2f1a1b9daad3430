"""Working on the user's own modules, and leaving them as they were."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from conformance.torch_compat import own_tensors, refresh_weights

Weights = Callable[[Tensor], Tensor]  # from a parameter or buffer to its stand-in


@contextlib.contextmanager
def borrowed(model: nn.Module, parameter: Weights, buffer: Weights, attribute: Weights = torch.clone) -> Iterator[None]:
    """Inside, `model` holds stand-ins, tied as the originals are. Whatever is then done to it is undone."""
    stand_ins: dict[int, Tensor] = {}
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            state = dict(vars(module))
            undo.callback(_restore, module, state)
            vars(module).update({name: _copied(value, attribute) for name, value in state.items()})
            for table, make in zip(own_tensors(module), (parameter, buffer), strict=True):
                for name, tensor in list(table.items()):
                    if tensor is not None:
                        # A scripted module's tables are not copied above.
                        undo.callback(table.__setitem__, name, tensor)
                        if id(tensor) not in stand_ins:
                            stand_ins[id(tensor)] = make(tensor)
                        table[name] = stand_ins[id(tensor)]
        for module in model.modules():
            refresh_weights(module)
        yield


def _copied(value: Any, attribute: Weights) -> Any:
    if isinstance(value, Tensor):
        return attribute(value.detach()).requires_grad_(value.requires_grad and value.is_leaf)
    if type(value) in (random.Random, numpy.random.Generator, numpy.random.RandomState):
        return copy.deepcopy(value)
    return copy.copy(value) if isinstance(value, dict | list | set) else value


def _restore(module: nn.Module, state: dict[str, Any]) -> None:
    vars(module).clear()
    vars(module).update(state)
