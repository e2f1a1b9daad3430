"""What a kernel is not blamed for: a derived profile that does not fit, and random numbers of its own."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from conformance.checking.link import Link
from conformance.checking.trial import ProfileTrial
from conformance.checking.variant import Variant
from conformance.deriving.example import BadExampleError
from conformance.oracle.expected import Expected, Oracle
from conformance.oracle.floor import CannotJudgeError, widened_truth
from conformance.oracle.problem import Problem
from conformance.results.failure import Raised
from conformance.spec.op import DerivedOp, DerivedProfile, Op, Profile
from conformance.spec.profiles import Limits, wanted_settings

_SAME_DRAW = 0.9  # a correlation
_HUGE = 2**23  # the product of a profile's sizes
_MOST_GROWTH = 4


def fair_problem(
    profile: Profile, draw: Callable[[Profile], Problem], oracle: Oracle, link: Link
) -> tuple[Problem, Expected | None]:
    """A derived profile gets milder until it is fair on every rank."""
    if not isinstance(profile, DerivedProfile):
        problem = draw(profile)
        return problem, None if problem.op.recover else oracle(problem)
    for settings in ({}, *profile.milder):
        milder, obstacle = copy.copy(profile), None
        milder.settings = {**profile.settings, **settings}
        try:
            problem = draw(milder)
            due = None if problem.op.recover else oracle(problem)
        except (CannotJudgeError, BadExampleError) as error:
            obstacle = str(error)
        except Exception as error:  # an op file was not written for every size
            obstacle = f"the op raised {type(error).__name__}: {error}"
        if not (obstacle := next(filter(None, link.gather(obstacle)), None)):
            return problem, due
    raise CannotJudgeError(obstacle)


def outgrows(op: Op, profile: Profile, limits: Limits) -> bool:
    """Whether a long profile becomes huge once its short sizes move to those that the kernel supports."""
    fitted, wanted = limits.fit(op, profile).settings, wanted_settings(op, profile)
    now, before = (math.prod(each[size] for size in op.sizes) for each in (fitted, wanted))
    return profile.may_be_refused and now > max(_HUGE, _MOST_GROWTH * before)


def refused_shape(trial: ProfileTrial) -> Raised | None:
    """The error with which every rank turned down sizes or options that it need not take, if they did."""
    profile, stopped = trial.profile, trial.first.stopped
    op = trial.problem.op
    if not profile.may_be_refused or {**op.sizes, **op.options}.items() <= profile.settings.items():
        return None
    refusal = stopped.failure.raised if stopped and stopped.in_forward and stopped.deliberate else None
    return refusal if all(trial.gather(refusal is not None)) else None


def require_same_draw(trial: ProfileTrial) -> None:
    """If its values are wrong, another seed must change the kernel's results as it does the reference's."""
    problem, op = trial.problem, trial.problem.op
    if not (isinstance(op, DerivedOp) and op.random and trial.first.complete):
        return
    wrong = [key for key, error in trial.first_errors.items() if key[0] == "output" and error.budget_used > 1]
    if not any(trial.gather(bool(wrong))):
        return
    other = replace(problem, chance=problem.chance + 1, backward=False)
    seen = trial.caller.observe(replace(other, backward=problem.backward), trial.outlines, Variant())
    one, two = (widened_truth(each)[2].values for each in (replace(problem, backward=False), other))
    differs = False
    for key in wrong if seen.complete else ():
        due, got = _change(one[key], two[key]), _change(trial.first.outputs[key[1]], seen.outputs[key[1]])
        differs |= bool(due.any() and due.dot(got) <= _SAME_DRAW * due.norm() * got.norm())
    if any(trial.gather(differs)):
        raise CannotJudgeError(
            "the reference is random, and the same seed does not give the kernel the same draw, so it cannot be"
            " judged; pass the mask or the noise to both as an argument"
        )


def _change(one: Tensor, other: Tensor) -> Tensor:
    return (one.to(torch.float64) - other.to(torch.float64)).nan_to_num(0, 0, 0).flatten()
