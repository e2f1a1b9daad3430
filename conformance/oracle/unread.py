"""The elements of a problem's operands that its reference does not read."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from conformance.oracle.marks import Exact
from conformance.oracle.problem import Problem
from conformance.oracle.reference import call_reference, plain_operators
from conformance.oracle.rounding import takes_any_dtype

_LARGE = 300.0  # its products still fit fp16
_BEYOND_ANY_THRESHOLD = 3e4
Results = dict[object, Tensor]


def with_garbage(problem: Problem, *, nan: bool) -> Problem:
    """The truth stays the same. Elements stay finite where NaN would spoil the reference's own results."""
    with contextlib.suppress(Exception):  # a reference that autograd cannot follow reads everything
        idle = _without_gradient(problem)
        results = _results(problem, {}) if idle else {}

        def is_harmless(fills: Mapping[str, float]) -> bool:
            filled = {name: problem.tensors[name].masked_fill(idle[name], fill) for name, fill in fills.items()}
            with contextlib.suppress(Exception):
                now = _results(problem, filled)
                return now.keys() == results.keys() and all(torch.equal(now[key], results[key]) for key in now)
            return False

        def harmless(names: list[str], *fills: float) -> list[str]:
            if not names or all(is_harmless(dict.fromkeys(names, each)) for each in fills):
                return names
            return [name for name in names if len(names) > 1 and harmless([name], *fills)]

        # What is merely below a threshold or a maximum has no gradient either.
        unread = harmless(list(idle), _BEYOND_ANY_THRESHOLD, -_BEYOND_ANY_THRESHOLD)
        fills = dict.fromkeys(unread, _LARGE) | dict.fromkeys(harmless(unread, math.nan) if nan else (), math.nan)
        if fills:
            return problem.with_values({n: problem.tensors[n].masked_fill(idle[n], it) for n, it in fills.items()})
    return problem


def has_idle_elements(problem: Problem) -> bool:
    with contextlib.suppress(Exception):
        return bool(_without_gradient(problem))
    return False


def _without_gradient(problem: Problem) -> dict[str, Tensor]:
    """A tensor that is ignored altogether may be there for the kernel, unless it is to hold a result."""
    names = [name for name in problem.op.may_hold_garbage(problem.operands) if problem.tensors[name].itemsize > 1]
    found = _results(problem, {}, names)
    idle = {name: found["gradient", name] == 0 for name in names}
    written = problem.op.written(problem.operands)
    return {name: each for name, each in idle.items() if each.any() and (name in written or not each.all())}


def _results(problem: Problem, changed: Mapping[str, Tensor], wanted: list[str] | None = None) -> Results:
    """In plain fp32, which is quick."""
    problem = replace(problem, backward=True) if wanted else problem
    names = problem.differentiable if wanted is None else wanted
    tensors = {n: t.float() if takes_any_dtype(t) else t for n, t in {**problem.tensors, **changed}.items()}
    leaves = {name: tensors[name].detach().requires_grad_() for name in names}
    with plain_operators(), problem.place.device if not problem.place.is_host else contextlib.nullcontext():
        given = {name: each.clone() for name, each in (tensors | leaves).items()}
        outputs = call_reference(problem.op, problem.profile, Exact(), given)
    found: Results = {name: each.detach() for name, each in outputs.items()}
    if roots := {name: each for name, each in outputs.items() if each.requires_grad and leaves}:
        upstream = [problem.upstream(name, each.shape).to(each.dtype) for name, each in roots.items()]
        gradients = torch.autograd.grad([*roots.values()], [*leaves.values()], upstream, materialize_grads=True)
        found |= {("gradient", name): each for name, each in zip(leaves, gradients, strict=True)}
    return found
