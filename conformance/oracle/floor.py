"""The reference's results, and the rounding floor around them. docs/oracle.md gives the formula."""

import contextlib
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.oracle.problem import DIFFERENTIABLE, Problem, derive_seed
from conformance.oracle.rounding import LEAST_JITTER, jitter_variance, shake
from conformance.spec.formats import FP32

DRAWS = 4
_MOST_BATCHED_ELEMENTS = 50_000

Key = tuple[str, str]  # ("output" or "gradient", name)


@dataclass(frozen=True)
class Due:
    truth: Tensor  # the reference in fp64
    variance: Tensor  # the floor, squared, per element
    fp32: Tensor  # the reference in fp32

    def times(self, scale: float) -> "Due":
        return Due(self.truth * scale, self.variance * scale**2, self.fp32 * scale)


class Exact:
    """The `Store` of a reference that rounds nothing."""

    largest_exponent = 0.0

    def __call__(self, value: Tensor) -> Tensor:
        return value

    def fp32(self, value: Tensor) -> Tensor:
        return value

    def log_space(self, value: Tensor) -> Tensor:
        largest = value.detach().nan_to_num(0, 0, 0).abs().max().item()
        self.largest_exponent = max(self.largest_exponent, largest)
        return value

    def operand(self, name: str, value: Tensor) -> Tensor:
        return value

    def jitter(self, value: Tensor) -> Tensor:
        return value


class Draw(Exact):
    """The `Store` of one imagined sound kernel."""

    def __init__(self, problem: Problem, generator: torch.Generator) -> None:
        self.problem = problem
        self.working = problem.allowance.working
        self.generator = generator
        # A scale moves the rounding grid, so that each draw rounds differently.
        self.scale = 2 ** (torch.rand((), generator=generator) - 0.5)

    def __call__(self, value: Tensor) -> Tensor:
        if self.working == (FP32,):
            return value
        value = value * self.scale
        for each in self.working:
            value = each.round(value)
        return value.div_(self.scale)

    def fp32(self, value: Tensor) -> Tensor:
        return shake(value, LEAST_JITTER, self.generator)

    def operand(self, name: str, value: Tensor) -> Tensor:
        value = self.jitter(value)
        return self(value) if may_be_rounded(self.problem, name) else value

    def jitter(self, value: Tensor) -> Tensor:
        return shake(value, jitter_width(self.problem), self.generator)


def may_be_rounded(problem: Problem, name: str) -> bool:
    """Autocast may round any operand of an op that it lowers, and any kernel may round its parameters."""
    operand, allowance = problem.operands[name], problem.allowance
    may_be_cast = operand.role == "parameter" or allowance.lowered is not None
    return may_be_cast and [each.dtype for each in allowance.working] != [operand.value.dtype]


def jitter_width(problem: Problem) -> float:
    """fp32 sums in another order differ by about this many roundoffs."""
    longest = max((problem.profile.settings[size] for size in problem.op.sizes), default=1)
    return max(LEAST_JITTER, math.sqrt(longest))


def compute_due(problem: Problem) -> dict[Key, Due]:
    exact = Exact()
    truth = evaluate(problem, torch.float64, exact)
    fp32 = evaluate(problem, torch.float32, Exact())
    draws = _draws(problem)
    relative = jitter_variance(max(jitter_width(problem), 8 * exact.largest_exponent))
    due = {}
    for key, value in truth.items():
        finite = value.nan_to_num(0, 0, 0)
        spacing = functools.reduce(torch.maximum, (each.spacing(finite) for each in problem.allowance.working))
        roundings = 1 if value.dim() else 3  # a mean rounds its sum, its count and their quotient
        variance = spacing.square_().mul_(roundings / 12).addcmul_(finite, finite, value=relative)
        for draw in draws:
            miss = draw[key].to(torch.float64, copy=True).sub_(value).nan_to_num_(0, 0, 0)
            variance.addcmul_(miss, miss, value=1 / DRAWS)
        due[key] = Due(value, variance, fp32[key])
    return due


def evaluate(problem: Problem, dtype: torch.dtype, store: Exact) -> dict[Key, Tensor]:
    """The reference's outputs and gradients, computed in `dtype`."""
    leaves = {name: _fresh(problem.tensors[name], dtype).requires_grad_() for name in problem.named(*DIFFERENTIABLE)}
    outputs = _forward(problem, dtype, store, leaves)
    upstream = {name: store.jitter(problem.upstream(name, output.shape)) for name, output in outputs.items()}
    return _backward(problem, leaves, outputs, upstream)


def output_shapes(problem: Problem) -> dict[str, torch.Size]:
    return {name: output.shape for name, output in _forward(problem, torch.float32, Exact(), {}).items()}


def _draws(problem: Problem) -> list[dict[Key, Tensor]]:
    generator = torch.Generator().manual_seed(derive_seed(problem.seed, "draws"))
    if sum(tensor.numel() for tensor in problem.tensors.values()) <= _MOST_BATCHED_ELEMENTS:
        with contextlib.suppress(RuntimeError):  # vmap cannot run every reference
            return _batched_draws(problem, generator)
    return [evaluate(problem, torch.float32, Draw(problem, generator)) for _ in range(DRAWS)]


def _batched_draws(problem: Problem, generator: torch.Generator) -> list[dict[Key, Tensor]]:
    """All draws in one pass, since a small problem's time goes on dispatch rather than arithmetic."""

    def one_draw(leaves: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return _forward(problem, torch.float32, Draw(problem, generator), leaves)

    names = problem.named(*DIFFERENTIABLE)
    leaves = {name: torch.stack([problem.tensors[name].float()] * DRAWS).requires_grad_() for name in names}
    outputs = torch.vmap(one_draw, randomness="different")(leaves)
    jitter = Draw(problem, generator).jitter
    upstream = {name: jitter(problem.upstream(name, each.shape[1:]).expand_as(each)) for name, each in outputs.items()}
    results = _backward(problem, leaves, outputs, upstream)
    return [{key: value[index] for key, value in results.items()} for index in range(DRAWS)]


def _forward(problem: Problem, dtype: torch.dtype, store: Exact, leaves: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    tensors = {
        name: store.operand(name, leaves[name]) if name in leaves else _fresh(tensor, dtype)
        for name, tensor in problem.tensors.items()
    }
    returned = problem.op.reference(problem.profile, store, **tensors)
    return dict(returned) if isinstance(returned, Mapping) else {"output": returned}


def _backward(
    problem: Problem, leaves: Mapping[str, Tensor], outputs: Mapping[str, Tensor], upstream: Mapping[str, Tensor]
) -> dict[Key, Tensor]:
    results = {("output", name): output.detach() for name, output in outputs.items()}
    if roots := [name for name, output in outputs.items() if output.requires_grad and name not in problem.operands]:
        gradients = torch.autograd.grad(
            [outputs[name] for name in roots],
            list(leaves.values()),
            [upstream[name].to(outputs[name].dtype) for name in roots],
            materialize_grads=True,
        )
        results |= {("gradient", name): gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return results


def _fresh(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
