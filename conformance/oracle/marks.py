"""The `Store` that a reference with marks gets: for the truth, and for one imagined sound kernel."""

import math

import torch
from torch import Tensor

from conformance.oracle.problem import Problem
from conformance.oracle.rounding import shake
from conformance.spec import policy
from conformance.spec.formats import FP32


class Exact:
    """The `Store` of a reference that rounds nothing."""

    largest_exponent = 0.0
    used = False

    def __call__(self, value: Tensor) -> Tensor:
        self.used = True
        return value

    def fp32(self, value: Tensor) -> Tensor:
        return self(value)

    def log_space(self, value: Tensor) -> Tensor:
        self.used = True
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
        self.scale = 2 ** (torch.rand((), generator=generator, device="cpu") - 0.5)

    def __call__(self, value: Tensor) -> Tensor:
        if self.working == (FP32,):
            return value
        value = value * self.scale
        for each in self.working:
            value = each.round(value)
        return value.div_(self.scale)

    def fp32(self, value: Tensor) -> Tensor:
        return shake(value, policy.FP32_JITTER, self.generator)

    def operand(self, name: str, value: Tensor) -> Tensor:
        value = self.jitter(value)
        return self(value) if may_be_rounded(self.problem, name) else value

    def jitter(self, value: Tensor) -> Tensor:
        return shake(value, jitter_width(self.problem), self.generator)


def may_be_rounded(problem: Problem, name: str) -> bool:
    """Autocast may round any operand of an op that it lowers, and any kernel may round its parameters.

    One that holds a weight in a form of its own rounds other values than the reference has.
    """
    operand, allowance = problem.operands[name], problem.allowance
    may_be_cast = operand.role == "parameter" or allowance.lowered is not None
    return name in problem.op.unshared or (
        may_be_cast and [each.dtype for each in allowance.working] != [operand.value.dtype]
    )


def jitter_width(problem: Problem) -> float:
    """fp32 sums in another order differ by about this many roundoffs."""
    longest = max((problem.profile.settings[size] for size in problem.op.sizes), default=1)
    return max(policy.FP32_JITTER, math.sqrt(longest))
