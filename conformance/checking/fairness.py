"""What a kernel is not blamed for: a derived input that does not fit, or that it need not take."""

import copy
import math
from collections.abc import Callable

import torch

from conformance.checking.link import Link
from conformance.checking.trial import ProfileTrial
from conformance.checking.variant import Variant
from conformance.deriving.example import BadExampleError
from conformance.oracle.compare import has_about_the_same_elements
from conformance.oracle.expected import Expected, Oracle
from conformance.oracle.problem import Problem
from conformance.oracle.reference import is_from_the_reference
from conformance.oracle.runs import CannotJudgeError, NotFiniteError
from conformance.results.failure import Raised
from conformance.spec.formats import is_narrow
from conformance.spec.op import Op, OtherProblem, Profile
from conformance.spec.profiles import Limits, wanted_settings
from conformance.spec.space import LONGEST

_HUGE = 2**23  # the product of a profile's sizes
_MOST_GROWTH = 4
_MOST_REDRAWS = 3


def fair_problem(
    profile: Profile, draw: Callable[[Profile], Problem], oracle: Oracle, link: Link, *, needs_floor: bool
) -> tuple[Problem, Expected | None]:
    """A derived profile gets milder until it is fair on every rank. If its truth is not finite, it is drawn again."""

    def expect(problem: Problem) -> Expected | None:
        if problem.op.recover:
            return None
        expected = oracle(problem)
        if needs_floor:
            expected.require_floor()
        elif profile.milder:  # a pass of the screen must not stand in for the milder input that it needs
            expected.require_first_draw()
        return expected

    if not profile.is_derived:
        return (problem := draw(profile)), expect(problem)
    attempts = [({}, profile.redraw), *((each, 0) for each in profile.milder)]
    for settings, redraw in attempts:
        milder, obstacle, is_unlucky = copy.copy(profile), None, False
        milder.settings, milder.redraw = {**profile.settings, **settings}, redraw
        try:
            problem = _drawn(draw, milder)
            expected = expect(problem)
        except CannotJudgeError as error:
            obstacle, is_unlucky = str(error), isinstance(error, NotFiniteError) and _has_new_values(problem)
        except Exception as error:
            if not is_from_the_reference(error):  # a fault of the oracle's is no reason to leave a profile out
                raise
            obstacle = f"the reference raised {type(error).__name__}: {error}"
        obstacles, unlucky = zip(*link.gather((obstacle, is_unlucky)), strict=True)
        if not (obstacle := next(filter(None, obstacles), None)):
            return problem, expected
        if any(unlucky) and (settings, redraw) == attempts[-1] and redraw < _MOST_REDRAWS and not profile.is_searched:
            attempts.append((settings, redraw + 1))
    raise CannotJudgeError(obstacle)


def _drawn(draw: Callable[[Profile], Problem], profile: Profile) -> Problem:
    try:
        return draw(profile)
    except (CannotJudgeError, BadExampleError) as error:
        raise CannotJudgeError(str(error)) from error
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # an op file was not written for every size
        raise CannotJudgeError(f"drawing its inputs raised {type(error).__name__}: {error}") from error


def _has_new_values(problem: Problem) -> bool:
    """At the example's own sizes, another seed would mostly give the example again."""
    return not problem.op.sizes.items() <= problem.profile.settings.items()


def outgrows(op: Op, profile: Profile, limits: Limits) -> bool:
    """Whether a long profile becomes huge once its short sizes move to those that the kernel supports."""
    fitted, wanted = limits.fit(op, profile).settings, wanted_settings(op, profile)
    now, before = (math.prod(each[size] for size in op.sizes) for each in (fitted, wanted))
    return profile.may_be_refused and now > max(_HUGE, _MOST_GROWTH * before)


def is_too_long(op: Op, profile: Profile, effort: float) -> bool:
    """A low effort leaves out the named profiles that stretch a size furthest."""
    if effort >= 1 or profile.is_searched or profile.name == op.profiles[0].name:
        return False
    first = wanted_settings(op, op.profiles[0])
    lengths = ((profile.settings.get(size, 0), first[size]) for size in op.sizes)
    return isinstance(profile, OtherProblem) or any(own > max(usual, LONGEST * effort) for own, usual in lengths)


def refused_shape(trial: ProfileTrial) -> Raised | None:
    """The error with which every rank turned down an input that it need not take, if they did."""
    profile, op = trial.profile, trial.problem.op
    is_optional = profile.may_be_refused and not {**op.sizes, **op.options}.items() <= profile.settings.items()
    is_foreign = profile.is_derived and trial.first.stopped and op.outside_domain(trial.problem.tensors)
    if not (is_optional or is_foreign or op.is_shrunk or profile.is_searched):
        return None
    raised = trial.first.stopped and trial.first.stopped.failure.raised
    if raised and raised.type == KeyError.__name__ and profile.has_other_options:
        return raised  # it has a table of the values that it takes
    refusal = trial.refusal_in(trial.first, trial.problem, Variant())
    if not refusal and (stopped := trial.first.stopped) and stopped.in_forward:
        stopped.failure.likely = (
            "it breaks on these sizes or options. If it is not meant to take them, have it raise or assert that, or"
            " name the profile in skip (in a matrix, in skip_profiles)"
        )
    return refusal


def require_what_is_not_owed(trial: ProfileTrial) -> None:
    """A kernel need not fit a size that we chose, take a guess, or give a gradient that was not asked for."""
    seen, unasked = trial.first, trial.profile.unasked_gradients
    if trial.profile.is_derived and seen.stopped and seen.stopped.out_of_memory and trial.caller.link.world_size == 1:
        raise CannotJudgeError("the kernel runs out of memory on it")
    has_lone_axis = any(name.endswith(".times") for name in trial.profile.settings)
    if trial.profile.is_a_guess and (seen.stopped or (seen.misshapen and (has_lone_axis or trial.profile.invented))):
        raise CannotJudgeError(f"the kernel does not take it: {seen.breakdowns[0].message}")
    if not unasked:
        return
    is_quantiser = any(is_narrow(each.dtype) for each in trial.outlines.values())
    if is_quantiser or not all(name in trial.true_gradients and trial.true_gradients[name].largest for name in unasked):
        raise CannotJudgeError("the reference has no gradient for it")
    given = [seen.gradients[name] for name in unasked if name in seen.gradients and seen.gradients[name].any()]
    # What autograd makes of a kernel for inference is often NaN, through a branch that `where` discards.
    is_for_inference = len(unasked) == len(trial.true_gradients)
    is_void = is_for_inference and not all(each.isfinite().all() for each in given)
    if seen.stopped or seen.detached or len(given) < len(unasked) or is_void:
        raise CannotJudgeError("the example asks for no gradient of it, and the kernel gives none")


def require_an_overflow_of_its_own(trial: ProfileTrial) -> None:
    """Special values at another size may be too much for the reference as it is written, and so for its equals."""
    op, profile = trial.problem.op, trial.profile
    if op.plain is None or op.floor != "stepwise" or not profile.has_special_values:
        return
    is_resized = any(profile.settings[size] > length for size, length in op.sizes.items())
    if is_resized and (keys := [key for key, error in trial.first_errors.items() if error.not_finite]):
        seen = trial.run_the_reference(Variant())
        errors = trial.errors(seen, trial.problem, screens=False)
        if seen.complete and all(key not in errors or errors[key].not_finite for key in keys):
            raise CannotJudgeError("the reference as it is written overflows too")


def require_settled_shapes(trial: ProfileTrial) -> None:
    """A value within rounding of a threshold may add or drop an element, and so move all that follow it."""
    if trial.expected is None:
        return
    wrong = [name for (kind, name), error in trial.first_errors.items() if kind == "output" and error.budget_used > 1]
    wrong = list(trial.first.outputs) if trial.first.misshapen else wrong
    unsettled = [name for name in wrong if name in trial.expected.unsettled()]
    explained = [
        has_about_the_same_elements(trial.first.outputs[n], trial.expected.floor["output", n]) for n in unsettled
    ]
    if any(trial.gather(bool(explained) and all(explained))):
        raise CannotJudgeError(
            f"which elements {', '.join(unsettled) or 'a result'} has depends on values that lie within rounding of"
            " a threshold, so it cannot be compared; return the mask, or give values that are further from it"
        )
