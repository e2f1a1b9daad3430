"""Running the sweep's cells in workers, where a crash costs one cell."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue

from conformance import cases
from conformance.checking.verdict import CheckConfig, decide
from conformance.isolation.group import Outcome, Site
from conformance.isolation.messages import Request
from conformance.isolation.pool import Pool
from conformance.matrix.known_issues import KnownIssue, mark_known, read_known_issues
from conformance.report.sweep import COLUMNS
from conformance.results.model import CellResult, Verdict
from conformance.results.privacy import anonymise
from conformance.running.jobs import group_plan
from conformance.spec.cell import SWEPT, Cell

HANDLERS = "conformance.sweeping.operators"
_TIMEOUT = 60


def known_issues() -> list[KnownIssue]:
    return read_known_issues(cases.SWEEP_ISSUES, None, built_in=True)


def sweep(
    names: Sequence[str], site: Site, workers: int, seed: int, issues: Sequence[KnownIssue]
) -> Iterator[CellResult]:
    idle: SimpleQueue[Pool] = SimpleQueue()

    def judge(name: str) -> list[CellResult]:
        pool = idle.get()
        try:
            return [_judge(pool, Cell(name, SWEPT, *setting, "cpu", 1), seed, issues) for setting in COLUMNS]
        finally:
            idle.put(pool)

    with contextlib.ExitStack() as stack:
        for _ in range(workers):
            idle.put(stack.enter_context(contextlib.closing(Pool(site, _TIMEOUT, 1))))
        threads = ThreadPoolExecutor(workers)
        stack.callback(threads.shutdown, cancel_futures=True)
        for cells in threads.map(judge, names):
            yield from cells


def _judge(pool: Pool, cell: Cell, seed: int, issues: Sequence[KnownIssue]) -> CellResult:
    started = time.monotonic()
    config = CheckConfig(cell.precision, seed=seed, may_refuse_half=True, only_checks=("forward", "backward"))
    outcome = pool.request(group_plan(), Request(f"{HANDLERS}:judge", (cell.op, config)))
    result = anonymise(CellResult.of(cell, _verdict(outcome, config)))
    result.grade({name: "everyday" for name in result.profiles if name.startswith("sample")}, otherwise="at_scale")
    result.seconds = round(time.monotonic() - started, 3)
    mark_known(result, issues)
    return result


def _verdict(outcome: Outcome, config: CheckConfig) -> Verdict:
    if (mishap := outcome.mishap) and mishap.status == "error":
        return Verdict(status="not_run", reason=f"the suite cannot judge it: {mishap.failure.message}")
    so_far: Verdict = outcome.items[0] if outcome.items else Verdict(status="not_run")
    reports = outcome.items[1:]
    if not mishap and not any(report.result for report in reports):
        so_far.reason = next((skip.reason for report in reports for skip in report.skips), so_far.reason)
        return so_far
    # Autocast cannot help an operator that it has no rule for, so a refusal is the same answer under it.
    refusing = replace(config, precision=replace(config.precision, autocast=None))
    verdict = decide(reports, refusing, (mishap.status, mishap.failure) if mishap else None)
    if verdict.status == "error":
        verdict.status = "not_run"
    verdict.policy, verdict.leads = so_far.policy, verdict.leads | so_far.leads
    return verdict
