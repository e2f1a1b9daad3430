"""The checks on the first run: it finishes, with the right dtypes and values."""

from conformance.judging.trial import Finding, ProfileTrial, label
from conformance.oracle.precision import dtype_name


def runs(trial: ProfileTrial) -> list[Finding]:
    raised = trial.first.raised
    return [trial.failure(raised.message, detail=raised.detail)] if raised else []


def dtype(trial: ProfileTrial) -> list[Finding] | None:
    outputs, operands = trial.first.outputs, trial.problem.tensors
    if not outputs:
        return None
    findings: list[Finding] = []
    for name, output in outputs.items():
        is_buffer = name in trial.problem.named("buffer")
        allowed = {operands[name].dtype} if is_buffer else trial.problem.precision.output_dtypes(operands)
        if output.dtype not in allowed:
            due = " or ".join(sorted(map(dtype_name, allowed)))
            findings.append(trial.failure(f"{name} is {dtype_name(output.dtype)}, due {due}", name))
    results = {name: got.dtype for name, got in outputs.items() if name not in trial.problem.named("buffer")}
    if not findings and len(set(results.values())) > 1:
        listing = ", ".join(f"{name} is {dtype_name(each)}" for name, each in results.items())
        findings.append(trial.failure(f"outputs and states disagree: {listing}"))
    return findings


def forward(trial: ProfileTrial) -> list[Finding] | None:
    if trial.first.misshapen:
        return [trial.failure(message, name) for name, message in trial.first.misshapen.items()]
    return _values(trial, "output") or None


def backward(trial: ProfileTrial) -> list[Finding] | None:
    return _values(trial, "gradient") or None


def _values(trial: ProfileTrial, wanted: str) -> list[Finding]:
    findings: list[Finding] = []
    for (kind, name), error in trial.first_errors.items():
        if kind != wanted:
            continue
        findings.append(trial.measurement(name, error))
        if error.budget_used <= 1:
            continue
        if kind == "gradient" and name not in trial.first.gradients:
            findings.append(trial.failure(f"{name}.grad is None: backward does not reach it", name))
        else:
            findings.append(
                trial.failure(f"{label((kind, name))} {error.describe()}", name, trial.profile.finds or None)
            )
    return findings
