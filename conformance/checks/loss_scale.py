"""The upstream gradient times a loss scale, as GradScaler gives it."""

import math
from dataclasses import replace

import torch

from conformance.checks.rerun import new_faults
from conformance.judging.trial import Finding, ProfileTrial
from conformance.judging.variant import Variant

_FIRST_SCALE = 65536.0  # GradScaler's
# What fp16 may be asked to hold. The room above is for a sound kernel's intermediate values.
_LARGEST_GRADIENT = 8192
_LARGEST_UPSTREAM = 4096
_LARGEST_SCALAR_UPSTREAM = 49152


class Scaled(Variant):
    def __init__(self, scale: float) -> None:
        self.description = f"with a loss scale of {scale:g}"
        self.recipe = {"loss_scale": scale}


def judge(trial: ProfileTrial) -> list[Finding] | None:
    in_fp16 = torch.float16 in trial.problem.precision.working
    # In fp16 any profile may have gradients that are subnormal without a scale, or sums that overflow with one.
    if not (trial.profile.rerun or (in_fp16 and not trial.problem.op.recover)):
        return None
    scale = _scale_that_fits_fp16(trial) if in_fp16 else _FIRST_SCALE
    problem, variant = replace(trial.problem, loss_scale=scale), Scaled(scale)
    likely = "a gradient is rounded, clamped or overflows before the upstream gradient is applied in full"
    return new_faults(trial, trial.run_variant(variant, problem), variant, likely, problem)


def _scale_that_fits_fp16(trial: ProfileTrial) -> float:
    bounded = [(gradient, _LARGEST_GRADIENT) for gradient in trial.true_gradients]
    for name, shape in trial.shapes.items():
        bounded.append((trial.problem.upstream(name, shape), _LARGEST_UPSTREAM if shape else _LARGEST_SCALAR_UPSTREAM))
    room = min(bound / max(values.nan_to_num(0, 0, 0).abs().max().item(), 1e-30) for values, bound in bounded)
    return min(_FIRST_SCALE, max(1.0, 2.0 ** math.floor(math.log2(room))))
