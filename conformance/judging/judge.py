"""One rank's part of a cell: every profile through every check."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path

from conformance import checks
from conformance.api.op import Op
from conformance.checks import basic
from conformance.devices.cpu import Device
from conformance.judging.global_state import pin_global_state
from conformance.judging.loading import load_kernel, load_op
from conformance.judging.observation import Bench
from conformance.judging.profiles import fit_profile, selected_profiles
from conformance.judging.trial import Finding, ProfileTrial, RunFailedError, dtype_names
from conformance.judging.variant import Variant
from conformance.oracle.cache import cached_due
from conformance.oracle.precision import Precision
from conformance.oracle.problem import Problem, side
from conformance.results.model import CheckResult, Failure, Measurement, ProfileResult
from conformance.workers.messages import JudgeCell, Link, LocalLink, ProfileReport


def judge_cell(job: JudgeCell, device: Device, link: Link) -> Iterator[ProfileReport]:
    op, rank = load_op(job.op), device.rank
    link.enter(None, "import")
    bench = Bench(load_kernel(job.kernel.source, op), device, link, job.remedy)
    pin_global_state()
    precision, supports = Precision.of(job.cell, op.dtypes), job.kernel.supports
    oracle = functools.partial(cached_due, op_name=job.cell.op, folder=Path(job.cache))
    left_out = {*supports.skip_checks, *(set(checks.ENGINES) - set(job.engines if link.world_size > 1 else ()))}
    selected = {name: check for name, check in checks.for_op(op).items() if name not in left_out}
    device.take_notes()
    notes = [f"ranks on {device.seat.machines} machines"] if device.seat.machines > 1 else []
    profiles = sorted(selected_profiles(op, supports), key=lambda profile: profile.name != job.first_profile)
    for declared in profiles:
        link.enter(declared.name, None)
        profile, given_up = fit_profile(op, declared, supports)
        trial = ProfileTrial(bench, Problem.draw(op, profile, precision, job.seed, rank), oracle)
        if declared is profiles[0] and rank == 0 and job.kernel.source and not job.remedy:
            notes += device.take_notes()
            _record_stock_dtypes(op, trial)
            device.take_notes()  # those are stock PyTorch's
        results = {}
        for name, check in selected.items():
            trial.check = name
            if check.applies(trial) and (findings := _run_check(check, trial)) is not None:
                results[name] = _check_result(findings)
            if job.remedy and name == "backward" and _any_rank_failed(results, link):
                break
        raised = trial.first.raised
        yield ProfileReport(
            profile=profile.name,
            rank=rank,
            result=ProfileResult(sizes={name: profile.settings[name] for name in op.sizes}, dtypes=trial.dtypes),
            checks=results,
            skipped=given_up + trial.skipped,
            notes=notes + device.take_notes(),
            raised=raised is not None or trial.raised_later,
            refused=raised is not None and raised.phase == "forward" and raised.may_refuse_dtypes,
            uses_b=any(side(operand) == "B" for operand in trial.problem.operands.values()),
        )
        if job.remedy and _any_rank_failed(results, link):
            return


def _any_rank_failed(results: Mapping[str, CheckResult], link: Link) -> bool:
    return any(link.gather(any(result.failures for result in results.values()), None))


def _run_check(check: checks.Check, trial: ProfileTrial) -> list[Finding] | None:
    try:
        return check.judge(trial)
    except RunFailedError as stopped:
        # With no finding, it was another rank that failed, and that rank reports it.
        return basic.breakdowns(trial, stopped.seen, stopped.variant) or None


def _check_result(findings: list[Finding]) -> CheckResult:
    failures = [finding for finding in findings if isinstance(finding, Failure)]
    measurements = [finding for finding in findings if isinstance(finding, Measurement)]
    return CheckResult(status="fail" if failures else "pass", failures=failures, measurements=measurements)


def _record_stock_dtypes(op: Op, trial: ProfileTrial) -> None:
    # Only for comparison, so a stock kernel that is absent or raises leaves it blank.
    with contextlib.suppress(Exception):
        stock = Bench(load_kernel(None, op), trial.bench.device, LocalLink())
        trial.dtypes.stock_outputs = dtype_names(stock.observe(trial.problem, trial.shapes, Variant()).outputs)
