"""Working on the user's own modules, and leaving them and the random generators as they were."""

import contextlib
import copy
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy
import torch
import torch.utils.checkpoint
from torch import Tensor, nn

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
            tables: list[tuple[Any, Weights]] = [(module._parameters, parameter), (module._buffers, buffer)]
            for table, make in tables:
                for name, tensor in list(table.items()):
                    if tensor is not None:
                        # A scripted module's tables are not copied above.
                        undo.callback(table.__setitem__, name, tensor)
                        if id(tensor) not in stand_ins:
                            stand_ins[id(tensor)] = make(tensor)
                        table[name] = stand_ins[id(tensor)]
        for module in model.modules():
            if isinstance(module, nn.RNNBase):
                module._init_flat_weights()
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


@contextlib.contextmanager
def plain_surroundings(devices: set[torch.device]) -> Iterator[None]:
    """Eager, with gradients, without autocast or TF32, and with every random generator put back afterwards."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in (device for device in devices if device.type != "cpu"):
            kind = torch.get_device_module(device)
            stack.callback(kind.set_rng_state, kind.get_rng_state(device), device)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for name in {device.type for device in devices}:
            stack.enter_context(torch.autocast(name, enabled=False))
        stack.callback(torch.clear_autocast_cache)
        stack.callback(torch._C._set_graph_executor_optimize, torch._C._get_graph_executor_optimize(False))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if any(device.type == "cuda" for device in devices):
            backends: Any = torch.backends
            for backend in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        _without_checkpoints(stack)
        yield


def _without_checkpoints(stack: contextlib.ExitStack) -> None:
    """Recomputation gives the same values, and would look like further calls of each module."""
    checkpoint = torch.utils.checkpoint

    def no_hooks(*args: object, **kwargs: object) -> Iterator[None]:
        yield

    stack.enter_context(mock.patch.object(checkpoint.CheckpointFunction, "apply", lambda run, _, *args: run(*args)))
    for name in [name for name in vars(checkpoint) if name.startswith("_checkpoint_without_reentrant")]:
        stack.enter_context(mock.patch.object(checkpoint, name, no_hooks))
