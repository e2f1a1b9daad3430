"""The upstream gradient times a loss scale, as GradScaler gives it."""

import math
from dataclasses import dataclass, replace

from conformance.checking.checks.rerun import rerun
from conformance.checking.trial import ProfileTrial, Records
from conformance.checking.variant import Variant
from conformance.oracle.expected import Magnitude
from conformance.oracle.problem import Problem
from conformance.spec.formats import FP16

_FIRST_SCALE = 65536.0  # GradScaler's
# What fp16 may be asked to hold. The room above is for a sound kernel's intermediate values.
_LARGEST_GRADIENT = 8192
_LARGEST_STEP = 32768
_LARGEST_UPSTREAM = 4096
_LARGEST_SCALAR_UPSTREAM = 49152


@dataclass
class Scaled(Variant):
    scale: float

    def describe(self) -> str:
        return f"with a loss scale of {self.scale:g}"

    def pose(self, problem: Problem) -> Problem:
        return replace(problem, loss_scale=self.scale)


def judge(trial: ProfileTrial) -> Records | None:
    op, in_fp16 = trial.problem.op, FP16 in trial.problem.allowance.working
    # In fp16 any profile may have gradients that are subnormal without a scale, or sums that overflow with one.
    shows_nothing_new = trial.profile.may_be_refused and not (trial.underflows or trial.profile.is_derived)
    if not trial.profile.rerun and (not in_fp16 or op.recover or shows_nothing_new):
        return None
    scale = _scale_that_fits_fp16(trial) if in_fp16 else _FIRST_SCALE
    likely = "a gradient is rounded, clamped or overflows before the upstream gradient is applied in full"
    return rerun(trial, Scaled(scale), likely)


def _scale_that_fits_fp16(trial: ProfileTrial) -> float:
    largest = [(gradient.largest, _LARGEST_GRADIENT) for gradient in trial.true_gradients.values()]
    for name, shape in ((name, each.shape) for name, each in trial.outlines.items() if each.has_gradient):
        upstream = Magnitude.of(trial.problem.upstream(name, shape))
        largest.append((upstream.largest, _LARGEST_UPSTREAM if shape else _LARGEST_SCALAR_UPSTREAM))
    room = min(bound / max(value, 1e-30) for value, bound in [*largest, (trial.largest_step, _LARGEST_STEP)])
    return min(_FIRST_SCALE, max(1.0, 2.0 ** math.floor(math.log2(room))))
