"""The checks on the first run: it finishes, with the right dtypes and values, and spoils nothing."""

from conformance.judging.observation import Observation
from conformance.judging.trial import Finding, ProfileTrial
from conformance.judging.variant import Variant
from conformance.oracle.precision import dtype_name


def runs(trial: ProfileTrial) -> list[Finding]:
    return breakdowns(trial, trial.first, Variant()) if trial.first.raised else []


def dtype(trial: ProfileTrial) -> list[Finding] | None:
    return wrong_dtypes(trial, trial.first, Variant()) if trial.first.outputs else None


def forward(trial: ProfileTrial) -> list[Finding] | None:
    return breakdowns(trial, trial.first, Variant()) if trial.first.misshapen else _values(trial, "output") or None


def backward(trial: ProfileTrial) -> list[Finding] | None:
    return _values(trial, "gradient") or None


def inputs_untouched(trial: ProfileTrial) -> list[Finding]:
    likely = "it works in place; if that is meant, add inputs_untouched to skip_checks"
    return [
        trial.failure(f"{phase} overwrites {name}", name, likely, look_at="overwritten")
        for name, phase in trial.first.overwritten.items()
    ]


def breakdowns(trial: ProfileTrial, seen: Observation, variant: Variant) -> list[Finding]:
    """Why a run stopped early on this rank."""
    if seen.raised:
        return [trial.failure(seen.raised.message, detail=seen.raised.detail, **variant.recipe)]
    return [
        trial.failure(message, name, look_at="shape", shape=list(trial.shapes[name]), **variant.recipe)
        for name, message in seen.misshapen.items()
    ]


def wrong_dtypes(trial: ProfileTrial, seen: Observation, variant: Variant) -> list[Finding]:
    operands, buffers = trial.problem.tensors, trial.problem.named("buffer")
    lead = f"{variant.description}, " if variant.description else ""
    findings: list[Finding] = []
    for name, output in seen.outputs.items():
        allowed = {operands[name].dtype} if name in buffers else trial.problem.precision.output_dtypes(operands)
        if output.dtype not in allowed:
            message = f"{lead}{name} is {dtype_name(output.dtype)}, due {' or '.join(sorted(map(dtype_name, allowed)))}"
            recipe = {"look_at": "dtype", "allowed": sorted(map(str, allowed)), **variant.recipe}
            findings.append(trial.failure(message, name, **recipe))
    results = {name: output.dtype for name, output in seen.outputs.items() if name not in buffers}
    if not findings and len(set(results.values())) > 1:
        listing = ", ".join(f"{name} is {dtype_name(each)}" for name, each in results.items())
        findings.append(
            trial.failure(f"{lead}outputs and states disagree: {listing}", look_at="agreement", **variant.recipe)
        )
    return findings


def _values(trial: ProfileTrial, wanted: str) -> list[Finding]:
    findings: list[Finding] = []
    for (kind, name), error in trial.first_errors.items():
        if kind != wanted:
            continue
        findings.append(trial.measurement(name, error))
        if error.budget_used > 1:
            failure = trial.wrong_values((kind, name), error, trial.profile.finds or None, Variant())
            if kind == "gradient" and name not in trial.first.gradients:
                failure.message, failure.likely = f"{name}.grad is None: backward does not reach it", None
            findings.append(failure)
    return findings
