"""One forward and backward pass of the whole model, with a tap on every tensor that enters or leaves a module."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from conformance.auditing.nested import Path, rebuild, swap, tensors_in
from conformance.auditing.step import BadModelError, Step
from conformance.auditing.watch import Arguments, Key, Patch, Watch, float_dtypes, floats_in
from conformance.results.audit import LOSS
from conformance.torch_compat import next_node_number, node_number, times_written


@dataclass
class Call:
    key: Key
    parent: Key | None
    autocast: torch.dtype | None
    with_grad: bool
    children: list[Key] = field(default_factory=list)
    # Those of its own code, by their operands' dtypes, with the sizes that known issues depend on.
    functions: dict[tuple[Any, tuple[torch.dtype, ...]], dict[str, float]] = field(default_factory=dict)
    dtypes: dict[Path, torch.dtype] = field(default_factory=dict)  # a path starts with "in" or "out"
    state_dtypes: dict[Path, torch.dtype] = field(default_factory=dict)  # of the tensors that are not tapped
    stored: dict[str, None] = field(default_factory=dict)  # the parameters and buffers that its own code touched
    gradient_dtypes: dict[Path, torch.dtype] = field(default_factory=dict)
    function_calls: int = 0  # in its own code, with a floating-point result
    finished: bool = False


@dataclass(frozen=True)
class Spot:
    """Where in the model something happened."""

    name: str
    function: Any = None
    dtypes: tuple[torch.dtype, ...] = ()


@dataclass(frozen=True)
class Breakdown:
    error: Exception
    phase: str
    spot: Spot
    autocast: torch.dtype | None = None
    node: str | None = None  # of autograd's graph
    gradient_dtypes: tuple[torch.dtype, ...] = ()
    progress: int = 0  # larger for a run that got further


class Run(Watch):
    """Subclasses look at the tensors in `passed` and `flowed_back`."""

    def __init__(self, step: Step, patches: Sequence[Patch], seed: int) -> None:
        super().__init__(step, patches, seed)
        self.calls: dict[Key, Call] = {}
        self.outputs: dict[Path, Tensor] = {}
        self.loss_source = "not reached"
        self.loss: Tensor | None = None
        self.gradients: dict[str, Tensor] = {}  # of the parameters and inputs, times the loss scale
        self.breakdown: Breakdown | None = None
        self._stored_names: dict[int, str] = {}
        self._timeline: list[tuple[int, Spot]] = []  # who made the autograd nodes from this number on
        self._raised: Breakdown | None = None
        self._last_node: tuple[int, str, tuple[torch.dtype, ...]] | None = None

    def passed(self, call: Call, side: str, value: Any) -> None:
        """`value` is the call's arguments or its result."""

    def cloned(self, original: Tensor, clone: Tensor) -> None:
        """The model goes on with `clone`."""

    def computed(self, call: Call, spot: Spot, arguments: Arguments, result: Any) -> None:
        """A function of the call's own code has returned."""

    def flowed_back(self, call: Call, path: Path, gradient: Tensor) -> None:
        """The gradient of one of the call's arguments or results."""

    def execute(self, arguments: Arguments, autocast: torch.dtype | None, loss_scale: float = 1.0) -> None:
        """The step must be borrowed."""
        self._stored_names = {id(tensor): name for name, tensor in self.step.stored().items()}
        leaves: dict[str, Tensor] = dict(self.step.model.named_parameters())
        leaves |= {f"(input {' '.join(map(str, path[1:]))})": each for path, each in tensors_in(arguments).items()}
        leaves = {name: each for name, each in leaves.items() if each.requires_grad and each.is_floating_point()}
        with self._noting_failure(self._forward_breakdown):
            with (
                torch.autocast(self.step.device.type, autocast, enabled=autocast is not None),
                self.over(self.step.names),
            ):
                self.outputs, loss, self.loss_source = self.step.forward(*arguments)
            self.loss = loss.detach()
        if self.breakdown is None and loss.requires_grad and leaves:
            self._follow_nodes(loss)
            with self._noting_failure(self._backward_breakdown):
                found = torch.autograd.grad(loss.float() * loss_scale, list(leaves.values()), allow_unused=True)
                self.gradients = {name: each for name, each in zip(leaves, found, strict=True) if each is not None}

    def call_module(self, module: nn.Module, arguments: Arguments) -> Any:
        key, parent, kind = self.next_key(module), self.stack[-1] if self.stack else None, self.step.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self.calls[key] = call = Call(key, parent, autocast, torch.is_grad_enabled())
        if parent:
            self.calls[parent].children.append(key)
        arguments, copies = self._tap(call, "in", arguments)
        self._mark(Spot(key.name))
        result = self.proceed(module, key, arguments)
        for original, clone, version in copies:
            if times_written(clone) != version:  # the caller may count on what the module did in place
                original.copy_(clone)
        result, _ = self._tap(call, "out", result)
        call.finished = True
        self._mark(Spot(parent.name if parent else LOSS))
        return result

    def call_function(self, function: Callable[..., Any], arguments: Arguments, call: Callable[[], Any]) -> Any:
        current = self.calls[self.stack[-1]]
        operands = floats_in(arguments)
        current.stored |= {name: None for each in operands if (name := self._stored_names.get(id(each)))}
        spot = Spot(current.key.name, function, tuple(each.dtype for each in operands))
        self._mark(spot)
        try:
            result = call()
        except Exception as error:
            self._raised = Breakdown(error, "forward", spot, current.autocast, progress=len(self._timeline))
            raise
        if result is None or floats_in(result):
            current.functions.setdefault((function, spot.dtypes), {})
            current.function_calls += 1
            self.computed(current, spot, arguments, result)
        self._mark(Spot(spot.name))
        return result

    def _tap(self, call: Call, side: str, value: Any) -> tuple[Any, list[tuple[Tensor, Tensor, int]]]:
        """A hook on the tensor itself would also count its other uses, and be lost if a view is changed in place."""
        copies: dict[int, tuple[Tensor, Tensor, int]] = {}

        def tapped(path: Path, tensor: Tensor) -> Tensor:
            call.dtypes[(side, *path)] = tensor.dtype
            if not (tensor.requires_grad and torch.is_grad_enabled()):
                return tensor
            if id(tensor) not in copies:
                self.cloned(tensor, clone := tensor.clone())
                clone.register_hook(functools.partial(self._hook, call, (side, *path)))
                copies[id(tensor)] = (tensor, clone, times_written(clone))
            return copies[id(tensor)][1]

        def state(path: Path, tensor: Tensor) -> Tensor:
            call.state_dtypes[(side, *path)] = tensor.dtype
            return tensor

        rebuild(value, lambda _, tensor: tensor, state)
        self.passed(call, side, value)
        return swap(value, tapped), list(copies.values())

    def _hook(self, call: Call, path: Path, gradient: Tensor | None) -> None:
        if gradient is not None and self.loss is not None:  # or it is one that the model takes itself, in forward
            call.gradient_dtypes[path] = gradient.dtype
            self.flowed_back(call, path, gradient)

    def _mark(self, spot: Spot) -> None:
        self._timeline.append((next_node_number(), spot))

    def _follow_nodes(self, loss: Tensor) -> None:
        def entering(number: int, name: str, gradients: Sequence[Tensor | None]) -> None:
            self._last_node = (number, name, float_dtypes(gradients))

        waiting: list[Any] = [loss.grad_fn]
        seen = set()
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen and not hasattr(node, "variable"):
                seen.add(node)
                node.register_prehook(functools.partial(entering, node_number(node), node.name()))
                waiting += [earlier for earlier, _ in node.next_functions]

    @contextlib.contextmanager
    def _noting_failure(self, locate: Callable[[Exception], Breakdown]) -> Iterator[None]:
        try:
            yield
        except (BadModelError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            self.breakdown = locate(error)

    def _forward_breakdown(self, error: Exception) -> Breakdown:
        if self._raised and self._raised.error is error:
            return self._raised
        if not self.stack:
            raise error
        call = self.calls[self.stack[-1]]
        return Breakdown(error, "forward", self._whole(call), call.autocast, progress=len(self._timeline))

    def _backward_breakdown(self, error: Exception) -> Breakdown:
        number, node, dtypes = self._last_node or (0, "", ())
        index = bisect.bisect_right(self._timeline, number, key=lambda mark: mark[0]) - 1
        spot = self._timeline[index][1]
        call = self.calls.get(Key(spot.name, 0))
        spot = self._whole(call) if call and spot.function is None else spot
        return Breakdown(error, "backward", spot, call.autocast if call else None, node, dtypes, 2**30 - index)

    def _whole(self, call: Call) -> Spot:
        """A module's own code, with the dtypes of its arguments, of its children's results and of its parameters."""
        sides = [(call, "in"), *((self.calls[child], "out") for child in call.children)]
        met = [dtype for each, side in sides for path, dtype in each.dtypes.items() if path[0] == side]
        parameters = list(self.step.module_named(call.key.name).parameters(recurse=False))
        return Spot(call.key.name, None, (*met, *float_dtypes(parameters)))
