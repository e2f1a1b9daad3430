"""Judging a further run without repeating what the first one already showed."""

from conformance.judging.observation import Observation
from conformance.judging.trial import Finding, ProfileTrial, label
from conformance.judging.variant import Variant
from conformance.oracle.problem import Problem


def new_faults(
    trial: ProfileTrial, seen: Observation, variant: Variant, likely: str | None = None, problem: Problem | None = None
) -> list[Finding]:
    """The tensors that are over their budget in `seen`, and clearly worse than in the first run."""
    findings: list[Finding] = []
    for key, error in trial.errors(seen, problem or trial.problem).items():
        kind, name = key
        asked_for = kind == "output" or variant.requires_grad(name)
        if asked_for and error.budget_used > max(1, 2 * trial.first_errors[key].budget_used):
            findings.append(trial.failure(f"{variant.description}, {label(key)} {error.describe()}", name, likely))
    return findings
