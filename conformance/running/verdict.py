"""From the ranks' reports to a cell's result."""

from collections.abc import Sequence
from dataclasses import asdict

from conformance.matrix.cell import Cell, Kernel
from conformance.results.model import CellResult, CheckResult, Failure, Measurement, Status
from conformance.workers.group import Mishap, Outcome
from conformance.workers.messages import ProfileReport

_CLEARLY = 5  # times worse


def result_of(cell: Cell, status: Status, reason: str | None = None) -> CellResult:
    return CellResult(id=cell.id, **asdict(cell), status=status, reason=reason)


def decide(cell: Cell, kernel: Kernel, outcome: Outcome) -> CellResult:
    mishap = outcome.mishap
    if mishap and mishap.status == "error":
        where = f' on profile "{mishap.profile}"' if mishap.profile else ""
        return result_of(cell, "error", f"the suite failed{where}, not the kernel: {mishap.message}\n{mishap.detail}")
    reports = sorted(outcome.reports, key=lambda report: report.rank)
    refusals = _legitimate_refusals(cell, kernel, reports)
    accepted = [report for report in reports if report.profile not in refusals]

    result = result_of(cell, "pass")
    result.checks = _merge_checks(accepted)
    result.profiles = {report.profile: report.result for report in reports if report.rank == 0}
    result.notes = list(dict.fromkeys(note for report in reports for note in report.notes))
    result.skipped = [
        *(f"profile {name}" for name in kernel.supports.skip_profiles),
        *(f"check {name}" for name in kernel.supports.skip_checks),
        *dict.fromkeys(note for report in reports for note in report.skipped),
        *(f"profile {name} ({message})" for name, message in refusals.items()),
    ]
    if mishap:
        # A check that did not see every profile has not passed.
        result.checks = {name: check for name, check in result.checks.items() if check.failures}
        add_mishap(result, mishap)
    elif any(result.failures()):
        result.status = "fail"
        _drop_unfounded_hints(result)
        if "ranks" not in kernel.supports.skip_checks:
            _blame_ranks(result)
    elif refusals and not any(report.uses_b or not cell.mixed for report in accepted):
        return result_of(cell, "unsupported", next(iter(refusals.values())))
    _keep_worst_rank(result)
    return result


def _legitimate_refusals(cell: Cell, kernel: Kernel, reports: Sequence[ProfileReport]) -> dict[str, str]:
    """The profiles that every rank turned down and was entitled to, with what it said."""
    if cell.autocast != "off":
        return {}
    any_half = kernel.built_in and cell.dtype != "fp32"
    accepted_somewhere = {report.profile for report in reports if not report.refused}
    return {
        report.profile: report.checks["runs"].failures[0].message
        for report in reports
        if report.profile not in accepted_somewhere and (any_half or (cell.mixed and report.uses_b))
    }


def _merge_checks(reports: Sequence[ProfileReport]) -> dict[str, CheckResult]:
    merged: dict[str, CheckResult] = {}
    for report in reports:
        for name, check in report.checks.items():
            total = merged.setdefault(name, CheckResult(status="pass"))
            total.failures += check.failures
            total.measurements += check.measurements
            total.status = "fail" if total.failures else "pass"
    return merged


def _add_failure(result: CellResult, name: str, failure: Failure) -> None:
    check = result.checks.setdefault(name, CheckResult(status="fail"))
    check.status = "fail"
    check.failures.append(failure)


def add_mishap(result: CellResult, mishap: Mishap) -> None:
    result.status, result.reason = mishap.status, mishap.message
    failure = Failure(
        message=mishap.message,
        profile=mishap.profile,
        rank=mishap.rank,
        detail=mishap.detail,
        fatal=True,
        recipe=dict(mishap.recipe or {}),
    )
    _add_failure(result, "runs", failure)


def _drop_unfounded_hints(result: CellResult) -> None:
    """A profile's aim explains nothing if the plainest profile is about as wrong, or another far worse."""
    plainest = next(iter(result.profiles))
    wrong = [(f, result.budget_used(name, f)) for name, f in result.failures() if name in ("forward", "backward")]
    baseline = max((used for failure, used in wrong if failure.profile == plainest), default=0)
    worst = max((used for _, used in wrong), default=0)
    for failure, used in wrong:
        overshadowed = used < _CLEARLY < worst / used
        if overshadowed or baseline > _CLEARLY or used <= _CLEARLY * baseline:
            failure.likely = None


def _blame_ranks(result: CellResult) -> None:
    """Fail `ranks` too for a fault that rank 0 does not have, unless the other rank's data could explain it."""
    plainest = next(iter(result.profiles))
    for name, failure in list(result.failures()):
        if name not in ("runs", "dtype", "forward", "backward") or any(
            each.rank == 0 for each in result.checks[name].failures
        ):
            continue
        if failure.profile == plainest and result.budget_used(name, failure) > 2:
            message = f"{name} holds on rank 0 and fails on rank {failure.rank}"
            likely = "the kernel uses rank 0's device, state or data"
            _add_failure(result, "ranks", Failure(message=message, rank=failure.rank, likely=likely))
            return


def _keep_worst_rank(result: CellResult) -> None:
    for check in result.checks.values():
        worst: dict[tuple[str, str], Measurement] = {}
        for each in check.measurements:
            key = (each.profile, each.tensor)
            worst[key] = max(worst.get(key, each), each, key=lambda measured: measured.budget_used)
        check.measurements = list(worst.values())
