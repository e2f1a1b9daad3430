"""Judging a further run without repeating what the first one already showed."""

from collections.abc import Mapping

from conformance.checking.checks.basic import wrong_dtypes, wrong_tensor
from conformance.checking.observation import Observation
from conformance.checking.trial import ProfileTrial, Records
from conformance.checking.variant import Variant
from conformance.oracle.compare import Error
from conformance.oracle.problem import Problem
from conformance.oracle.reference import Key
from conformance.spec import policy


def rerun(trial: ProfileTrial, variant: Variant, likely: str) -> Records:
    problem = variant.pose(trial.problem)
    return new_faults(trial, trial.run_variant(variant, problem), variant, likely, problem)


def new_faults(
    trial: ProfileTrial,
    seen: Observation,
    variant: Variant,
    likely: str | None = None,
    problem: Problem | None = None,
    baseline: Mapping[Key, Error] | None = None,
    margin: float = 1,
) -> Records:
    """The tensors that are over their budget in `seen`, and clearly worse than in `baseline` or the first run.

    `margin` is the further factor for a problem with other values, on which a borderline kernel errs more or less.
    """
    changed_dtype = any(output.dtype != trial.first.outputs[name].dtype for name, output in seen.outputs.items())
    records = wrong_dtypes(trial, seen, variant) if changed_dtype else []
    expects = {"output": variant.expects_output, "gradient": variant.expects_gradient}
    unwanted = [key for key in trial.first_errors if not expects[key[0]](key[1])]
    for key, error in trial.errors(seen, problem or trial.problem, unwanted).items():
        if error.budget_used <= margin:
            continue
        first, factor = trial.first_errors_by_floor[key], policy.CLEARLY_WORSE
        # Repeated values can cancel to a result, and so to a floor, of almost nothing.
        only_cancels = error.bound.limit < first.bound.limit / factor and error.rms < first.bound.limit
        if error.budget_used > margin * factor * (baseline or {}).get(key, first).budget_used and not only_cancels:
            records += [wrong_tensor(trial, seen, key, error, variant, likely), trial.measurement(key[1], error)]
    return records
