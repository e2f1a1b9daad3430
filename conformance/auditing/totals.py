"""A whole run against the fp32 run."""

import math

from conformance.auditing.baseline import Baseline
from conformance.auditing.run import Run
from conformance.oracle.totals import relative, squares
from conformance.results.audit import TotalError


def total_error(run: Run, baseline: Baseline, loss_scale: float) -> TotalError:
    """That of the worst output, and that of all the gradients taken as one vector."""
    if run.breakdown or run.loss is None or not baseline.is_finite:
        return TotalError(output=None, gradient=None, has_gradient=bool(baseline.gradients))
    outputs = [
        relative([squares(run.outputs[path], expected)])
        for path, expected in baseline.outputs.items()
        if path in run.outputs
    ]
    gradients = (
        squares(run.gradients[name] if name in run.gradients else expected * 0, expected, loss_scale)
        for name, expected in baseline.gradients.items()
    )
    output = max(outputs, default=0.0) if run.loss.isfinite() else math.inf
    gradient = finite(relative(gradients)) if baseline.gradients else None
    return TotalError(output=finite(output), gradient=gradient, has_gradient=bool(baseline.gradients))


def underflow_share(run: Run, baseline: Run) -> float:
    lost = expected = 0
    for name in (name for name in baseline.gradients if name in run.gradients):
        present = baseline.gradients[name].to_dense() != 0
        expected += int(present.count_nonzero())
        lost += int(present.logical_and_(run.gradients[name].to_dense() == 0).count_nonzero())
    return lost / expected if expected else 0.0


def finite(value: float | None) -> float | None:
    return float(f"{value:.4g}") if value is not None and math.isfinite(value) else None
