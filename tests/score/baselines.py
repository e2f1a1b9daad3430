"""Two common ways of testing a kernel. Each runs it once, forward and backward, on the op's `randn` profile."""

import importlib

import torch

from conformance.devices import device_named
from conformance.judging.loading import load_kernel
from conformance.judging.observation import Bench
from conformance.judging.profiles import fit_profile
from conformance.judging.variant import Variant
from conformance.matrix.cell import Cell
from conformance.matrix.schema import Supports
from conformance.oracle.floor import Exact, evaluate, output_shapes
from conformance.oracle.precision import Precision
from conformance.oracle.problem import Problem
from conformance.workers.messages import LocalLink

ASSERT_CLOSE = "assert_close on randn inputs"
TWICE_STOCK = "twice stock PyTorch's error"


def rejections(specimen, dtype, autocast, seed):
    """For each method, whether it rejects the kernel. They run in one process, as such tests do."""
    op = importlib.import_module(f"conformance.cases.{specimen.op}").OP
    precision = Precision.of(Cell(specimen.op, "", dtype, autocast, "cpu", 1), op.dtypes)
    problem = Problem.draw(op, fit_profile(op, op.profiles[0], Supports())[0], precision, seed, rank=0)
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
    seen = Bench(kernel, device_named("cpu"), LocalLink()).observe(problem, output_shapes(problem), Variant())
    if not seen.complete:
        return None
    if problem.op.recover:
        problem = problem.with_values(problem.op.recover(problem.profile, seen))
    got = {"output": seen.outputs, "gradient": seen.gradients}
    truths = evaluate(problem, torch.float64, Exact())
    return {(kind, name): (got[kind].get(name, 0 * truth), truth) for (kind, name), truth in truths.items()}


def _close(got, truth):
    try:
        torch.testing.assert_close(got, truth.to(got.dtype))
    except AssertionError:
        return False
    return True


def _error(got, truth):
    return (got - truth).abs().max()
