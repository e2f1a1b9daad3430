"""A function or a module class, presented alike: as one module that holds the problem's parameters."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from conformance.checking.remedies import compile_remedy
from conformance.errors import suggestion
from conformance.oracle.problem import Problem
from conformance.oracle.reference import comparable
from conformance.spec.op import named


class NotADropInError(Exception):
    """The kernel does not have the op's interface. Never a legitimate refusal."""


class Subject(nn.Module):
    def __init__(self, kernel: Any, problem: Problem, device: torch.device, remedy: str | None = None) -> None:
        super().__init__()
        self.remedy = remedy
        self.problem = problem
        self.state: dict[str, Tensor] = {}  # parameters and buffers, by operand name
        self.module: nn.Module | None = None
        self._kernel: Callable[[], Any] = lambda: kernel  # as an attribute, a module would become a part of this one
        if problem.op.build_module and problem.op.is_module(kernel):
            self._build(problem.op.build_module(kernel, problem.profile), device)
            return
        for name in problem.named("parameter", "buffer"):
            value = problem.tensors[name].to(device, copy=True)
            self.state[name] = nn.Parameter(value, problem.backward) if name in problem.named("parameter") else value
        self.owned = nn.ParameterList(self.state[name] for name in problem.named("parameter"))

    def forward(self, inputs: Mapping[str, Tensor]) -> Mapping[str, Any]:
        return {name: comparable(each) for name, each in self._call(inputs).items()}

    def _call(self, inputs: Mapping[str, Tensor]) -> Mapping[str, Any]:
        op, profile, buffers = self.problem.op, self.problem.profile, self.problem.named("buffer")
        if self.module is None:
            parameters = dict(zip(self.problem.named("parameter"), self.owned, strict=True))  # FSDP swaps them
            return op.call(self._kernel(), self.reach, profile, {**inputs, **self.state, **parameters}, buffers)
        module = self.reach(self.module)
        returned = op.call_module(module, profile, **inputs) if op.call_module else module(*inputs.values())
        now = dict(self.module.named_buffers())  # it may have rebound a buffer rather than updated it
        return {**named(returned), **{name: _find(name, "buffer", now).clone() for name in buffers}}

    def resume(self, inputs: Mapping[str, Tensor]) -> None:
        """After another call of the kernel, which may be one instance of a module for both."""
        self.problem.op.lend(self._kernel(), {**inputs, **self.state})

    @torch.no_grad()
    def update(self, problem: Problem) -> None:
        """In place, as an optimiser does."""
        self.problem = problem
        for name in problem.named("parameter", "buffer"):
            if name in problem.writable and self.module is not None:
                self.state[name] = _find(name, "buffer", dict(self.module.named_buffers()))
            self.state[name].copy_(problem.tensors[name]).grad = None

    def reach(self, kernel: Any) -> Any:
        """What the op calls in the kernel's place."""
        return functools.partial(compile_remedy(self.remedy), kernel) if self.remedy else kernel

    def _build(self, module: object, device: torch.device) -> None:
        if not isinstance(module, nn.Module):
            raise NotADropInError(f"this op takes a module class, and the target returned {type(module).__name__}")
        # Tensors that the op does not know would leave DDP waiting for their gradients.
        self.module = module.to(device, self.problem.allowance.precision.weights.dtype).requires_grad_(False)
        parameters, buffers = dict(module.named_parameters()), dict(module.named_buffers())
        for name in self.problem.named("parameter", "buffer"):
            operand = self.problem.operands[name]
            tensor = _find(name, operand.role, parameters if operand.role == "parameter" else buffers)
            if tensor.shape != operand.value.shape:
                raise NotADropInError(
                    f"its {name} has shape {list(tensor.shape)}, expected {list(operand.value.shape)}"
                )
            self.state[name] = tensor.copy_(operand.value).requires_grad_(name in self.problem.differentiable)


def _find(name: str, role: str, tensors: Mapping[str, Tensor]) -> Tensor:
    """By PyTorch's name, which a wrapper may have prefixed with that of its inner module."""
    matches = [name] if name in tensors else [each for each in tensors if each.endswith(f".{name}")]
    if len(matches) != 1:
        found = ", ".join(tensors) or "none"
        raise NotADropInError(f"the module needs one {role} named {name!r} and has: {found}{suggestion(name, tensors)}")
    return tensors[matches[0]]
