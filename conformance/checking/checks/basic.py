"""The checks on the first run: it finishes, with the right dtypes and values, and spoils nothing."""

from conformance.checking.observation import Observation
from conformance.checking.trial import ProfileTrial, Records
from conformance.checking.variant import Variant
from conformance.spec.formats import dtype_name
from conformance.spec.op import DerivedOp


def runs(trial: ProfileTrial) -> Records:
    return [trial.first.stopped.failure] if trial.first.stopped else []


def dtype(trial: ProfileTrial) -> Records | None:
    return wrong_dtypes(trial, trial.first, Variant()) if trial.first.outputs else None


def forward(trial: ProfileTrial) -> Records | None:
    return [*trial.first.misshapen] or _values(trial, "output") or None


def backward(trial: ProfileTrial) -> Records | None:
    return _values(trial, "gradient") or None


def inputs_untouched(trial: ProfileTrial) -> Records:
    is_derived = isinstance(trial.problem.op, DerivedOp)
    remedy = "name that argument in in_place" if is_derived else "add inputs_untouched to skip_checks"
    likely = f"it works in place; if that is meant, {remedy}"
    written = trial.first.overwritten.items()
    return [trial.failure("overwritten", tensor=name, phase=phase, likely=likely) for name, phase in written]


def wrong_dtypes(trial: ProfileTrial, seen: Observation, variant: Variant) -> Records:
    records: Records = []
    for name, output in seen.outputs.items():
        allowed = trial.problem.output_dtypes(name, trial.outlines[name].dtype)
        if output.dtype not in allowed:
            due = " or ".join(sorted(map(dtype_name, allowed)))
            records.append(trial.failure("wrong_dtype", variant, tensor=name, got=dtype_name(output.dtype), due=due))
    results = {n: t.dtype for n, t in seen.outputs.items() if t.is_floating_point() and n not in trial.problem.writable}
    if not records and len(set(results.values())) > 1 and not isinstance(trial.problem.op, DerivedOp):
        listing = ", ".join(f"{name} is {dtype_name(each)}" for name, each in results.items())
        records.append(trial.failure("dtypes_disagree", variant, got=listing))
    return records


def _values(trial: ProfileTrial, wanted: str) -> Records:
    records: Records = []
    for (kind, name), error in trial.first_errors.items():
        if kind != wanted:
            continue
        records.append(trial.measurement(name, error))
        if error.budget_used <= 1:
            continue
        likely = _detached(trial) if kind == "gradient" else None
        if kind == "gradient" and name not in trial.first.gradients:
            records.append(
                trial.failure("no_gradient", tensor=name, phase="backward", bound=error.bound, likely=likely)
            )
        else:
            records.append(
                trial.wrong_values((kind, name), error, Variant(), likely=likely or trial.profile.finds or None)
            )
    return records


def _detached(trial: ProfileTrial) -> str | None:
    if not (names := trial.first.detached):
        return None
    if not trial.has_backward:
        return 'it has no backward; if that is meant, say supports: {backward: false}, or skip=["backward"]'
    return f"{', '.join(names)} is cut off from autograd; if that is meant, detach it in the reference too"
