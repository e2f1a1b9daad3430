"""One call's own code, run again alone.

Its children are not run. Each returns what it returned in fp32, and what it is passed counts as a result of the call,
with the gradient that it had in fp32. So every operation of the model is in exactly one replay.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from conformance.auditing.baseline import Baseline
from conformance.auditing.casting import HALVES, like
from conformance.auditing.nested import Path, rebuild, swap, tensors_in
from conformance.auditing.run import Run
from conformance.auditing.seeding import is_random
from conformance.auditing.watch import Arguments, Key, Patch, Watch
from conformance.borrowing import borrowed
from conformance.oracle.rounding import fitted
from conformance.oracle.totals import MASKED, is_fill, largest
from conformance.results.model import Workaround
from conformance.torch_compat import unseen_by_dispatch_modes

Place = tuple[Key, Path]
Name = tuple[str, object]  # ("output" or "gradient", a place or a parameter's name)
Results = dict[Name, Tensor]


class DivergedError(Exception):
    """The call does not take the course that it took in fp32."""


class Evidence:
    """What the replays start from. The step must be borrowed, with the recipe's weights."""

    def __init__(self, values: Baseline, in_recipe: Run, loss_scale: float) -> None:
        self.values, self.in_recipe = values, in_recipe
        self.loss_scale = loss_scale  # for the gradients among `values`
        self.stored_names = {id(tensor): name for name, tensor in values.step.stored().items()}


@dataclass(frozen=True)
class Manner:
    """How a replay treats the values that the module has in the recipe."""

    patches: Sequence[Patch]
    like: Run  # whose autocast state to take
    operand: Callable[[Tensor], Tensor]  # random numbers count as operands
    # By name, what stands in for some parameters and buffers instead of the operand made from the recipe's.
    weights: Mapping[str, Callable[[], Tensor]] = field(default_factory=dict)
    choices: Callable[[], AbstractContextManager[object]] = nullcontext  # how near ties are decided
    # Stands around each call of a torch function.
    around: Callable[[Any, Arguments, Callable[[], Any]], Any] = lambda function, arguments, call: call()
    with_children: bool = False  # they really run, for a loop that hands its state through them

    def patched(self, name: str, remedy: Workaround) -> "Manner":
        return replace(self, patches=[*self.patches, Patch(frozenset([name]), None, remedy)])


class Replay(Watch):
    def __init__(self, evidence: Evidence, key: Key, manner: Manner) -> None:
        super().__init__(evidence.values.step, manner.patches, evidence.values.seed)
        self._baseline, self._flow, self._scale = evidence.values, evidence.in_recipe, evidence.loss_scale
        self._key, self._manner, self._stored_names = key, manner, evidence.stored_names
        self._children = iter(() if manner.with_children else self._baseline.calls[key].children)
        self._leaves: dict[object, Tensor] = {}
        self._results: dict[Place, Tensor] = {}
        self.given_too_much = False  # an operand did not fit its dtype

    def run(self) -> Results:
        """The step must be borrowed, with the recipe's weights."""
        key, module = self._key, self.step.module_named(self._key.name)
        call, convert = self._manner.like.calls.get(key), self._manner.operand
        lowered, children = call and call.autocast, self._baseline.calls[key].children
        # A module may use its children's parameters too, but converting all at every level would cost too much.
        own, touched = set(map(id, module.parameters(recurse=False))), self._flow.calls[key].stored
        autocast = torch.autocast(self.step.device.type, lowered or None, enabled=lowered is not None)

        def stand_in(tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
            given = self._manner.weights.get(self._stored_names.get(id(tensor), ""))
            return like(tensor, lambda value: given() if given else convert(value))

        def weight(tensor: Tensor) -> Tensor:
            is_used = self._manner.with_children or id(tensor) in own or self._stored_names.get(id(tensor)) in touched
            return self._leaves.setdefault(names[id(tensor)], stand_in(tensor, convert)) if is_used else tensor

        def state(tensor: Tensor) -> Tensor:
            return stand_in(tensor, lambda value: convert(value.clone()))

        names = {id(each): name for name, each in module.named_parameters()}
        watched = [*module.modules(), *(self.step.module_named(child.name) for child in children)]
        with borrowed(module, weight, state, state):
            arguments = self._hand(key, "in")
            with self._manner.choices():
                with autocast, torch.set_grad_enabled(self._flow.calls[key].with_grad), self.over(watched):
                    result = self.proceed(module, key, arguments)
                if next(self._children, None):
                    raise DivergedError("it calls fewer modules than in fp32")
                self._collect(key, "out", result)
                gradients = self._gradients()
            return {("output", place): self._masked(place) for place in self._results} | gradients

    def call_module(self, module: nn.Module, arguments: Arguments) -> Any:
        if self._manner.with_children:
            return self.proceed(module, self.next_key(module), arguments)
        child = next(self._children, None)
        if child is None or child.name != self.step.names[module] or child not in self._flow.calls:
            raise DivergedError("it calls other modules than in fp32")
        self._collect(child, "in", arguments)
        with unseen_by_dispatch_modes():
            result = self._hand(child, "out")
        # That remedy takes in the children, which then return fp32.
        if any(each.name == "fp32" for each in self.remedies_around(self._key.name)):
            result = swap(result, lambda _, tensor: tensor.float() if tensor.dtype in HALVES else tensor)
        self.reseed(child, "after")
        return result

    def call_function(self, function: Callable[..., Any], arguments: Arguments, call: Callable[[], Any]) -> Any:
        result = self._manner.around(function, arguments, call)
        if is_random(function) and result.is_floating_point() and not result.requires_grad:
            result.copy_(self._manner.operand(result))
        return result

    def _hand(self, key: Key, side: str) -> Any:
        handed: dict[int, Tensor] = {}
        dtypes = self._flow.calls[key].dtypes

        def operand(path: Path, value: Tensor) -> Tensor:
            if id(value) not in handed:
                dtype = dtypes.get((side, *path), value.dtype)
                handed[id(value)] = leaf = self._manner.operand(self._fitted(value, dtype))
                if (key, (side, *path)) in self._baseline.differentiable:
                    self._leaves[key, (side, *path)] = leaf.requires_grad_()
                    handed[id(value)] = leaf.clone()  # the module may work in place
            return handed[id(value)]

        def state(path: Path, value: Tensor) -> Tensor:
            dtype = self._flow.calls[key].state_dtypes.get((side, *path), value.dtype)
            return self._manner.operand(_rounded(value, dtype)) if value.is_floating_point() else value.clone()

        return rebuild(self._baseline.values[key, side], operand, state)

    def _fitted(self, value: Tensor, dtype: torch.dtype) -> Tensor:
        self.given_too_much |= dtype == torch.float16 and largest(value) > torch.finfo(dtype).max
        return _rounded(value, dtype)

    def _masked(self, place: Place) -> Tensor:
        """A result, with -inf for a mask's fill. In fp16 a sum of two fills would look like an overflow."""
        result = self._results[place].detach()
        if not result.numel() or result.min() > MASKED:
            return result
        return result.masked_fill(is_fill(self._baseline.value_at(*place)) & (result <= MASKED), -torch.inf)

    def _collect(self, key: Key, side: str, value: Any) -> None:
        expected = tensors_in(self._baseline.values[key, side])
        for path, tensor in tensors_in(value).items():
            if path in expected and tensor.shape != expected[path].shape:
                raise DivergedError("its shapes differ from those in fp32")
            if path in expected:
                self._results[key, (side, *path)] = tensor.clone()

    def _gradients(self) -> Results:
        upstream = self._baseline.upstream
        roots = {place: each for place, each in self._results.items() if each.requires_grad and place in upstream}
        leaves = {name: each for name, each in self._leaves.items() if each.requires_grad and each.is_floating_point()}
        if not (roots and leaves):
            return {}
        with unseen_by_dispatch_modes():
            given = [
                self._manner.operand(_rounded(upstream[key, path] * self._scale, self._flow.calls[key].dtypes[path]))
                for key, path in roots
            ]
        found = torch.autograd.grad(list(roots.values()), list(leaves.values()), given, allow_unused=True)
        return {("gradient", name): each for name, each in zip(leaves, found, strict=True) if each is not None}


def _rounded(value: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy. What is finite stays so, or a module would be blamed for an overflow before it."""
    return value.clone() if value.dtype == dtype else fitted(value, dtype)
