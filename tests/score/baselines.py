"""Two common ways of testing a kernel. Each runs it once, forward and backward, on the op's `randn` profile."""

import importlib

import torch

from conformance.checking.link import LocalLink
from conformance.checking.observation import Caller
from conformance.checking.variant import Variant
from conformance.devices import device_named
from conformance.loading import load_kernel
from conformance.oracle.marks import Exact
from conformance.oracle.reference import evaluate, outlines_of
from conformance.spec.precision import Precision

from ..support import problem_of

ASSERT_CLOSE = "assert_close on randn inputs"
TWICE_STOCK = "twice stock PyTorch's error"


def rejections(specimen, dtype, autocast, seed):
    """For each method, whether it rejects the kernel. They run in one process, as such tests do."""
    op = importlib.import_module(f"conformance.cases.{specimen.op}").OP
    problem = problem_of(op, Precision.named(dtype, autocast), seed)
    own = _results_and_truths(getattr(importlib.import_module(specimen.module), specimen.name), problem)
    if own is None:
        return {ASSERT_CLOSE: True, TWICE_STOCK: True}
    stock = _results_and_truths(load_kernel(None, op), problem)
    return {
        ASSERT_CLOSE: not all(_close(*pair) for pair in own.values()),
        # Where stock PyTorch does not run, the rule has nothing to say.
        TWICE_STOCK: stock is not None and not all(_error(*own[key]) <= 2 * _error(*stock[key]) + 1e-5 for key in own),
    }


def _results_and_truths(kernel, problem):
    seen = Caller(kernel, device_named("cpu"), LocalLink()).observe(problem, outlines_of(problem), Variant())
    if not seen.complete:
        return None
    if problem.op.recover:
        problem = problem.with_values(problem.op.recover(problem.profile, seen))
    got = {"output": seen.outputs, "gradient": seen.gradients}
    truths = evaluate(problem, torch.float64, Exact()).values
    return {(kind, name): (got[kind].get(name, 0 * truth), truth) for (kind, name), truth in truths.items()}


def _close(got, truth):
    try:
        torch.testing.assert_close(got, truth.to(got.dtype))
    except AssertionError:
        return False
    return True


def _error(got, truth):
    return (got - truth).abs().max()
