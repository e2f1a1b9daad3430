"""The checks on the first run: it finishes, with the right dtypes and values, and spoils nothing."""

from conformance.checking.observation import Observation
from conformance.checking.trial import ProfileTrial, Records
from conformance.checking.variant import Variant
from conformance.spec.formats import dtype_name


def runs(trial: ProfileTrial) -> Records:
    return [trial.first.stopped.failure] if trial.first.stopped else []


def dtype(trial: ProfileTrial) -> Records | None:
    return wrong_dtypes(trial, trial.first, Variant()) if trial.first.outputs else None


def forward(trial: ProfileTrial) -> Records | None:
    return [*trial.first.misshapen] or _values(trial, "output") or None


def backward(trial: ProfileTrial) -> Records | None:
    return _values(trial, "gradient") or None


def inputs_untouched(trial: ProfileTrial) -> Records:
    likely = "it works in place; if that is meant, add inputs_untouched to skip_checks"
    written = trial.first.overwritten.items()
    return [trial.failure("overwritten", tensor=name, phase=phase, likely=likely) for name, phase in written]


def wrong_dtypes(trial: ProfileTrial, seen: Observation, variant: Variant) -> Records:
    buffers = trial.problem.named("buffer")
    records: Records = []
    for name, output in seen.outputs.items():
        allowed = trial.problem.output_dtypes(name)
        if output.dtype not in allowed:
            due = " or ".join(sorted(map(dtype_name, allowed)))
            records.append(trial.failure("wrong_dtype", variant, tensor=name, got=dtype_name(output.dtype), due=due))
    results = {name: output.dtype for name, output in seen.outputs.items() if name not in buffers}
    if not records and len(set(results.values())) > 1:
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
        if kind == "gradient" and name not in trial.first.gradients:
            records.append(trial.failure("no_gradient", tensor=name, phase="backward", bound=error.bound))
        else:
            records.append(trial.wrong_values((kind, name), error, Variant(), likely=trial.profile.finds or None))
    return records
