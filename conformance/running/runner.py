"""Running cells, one at a time, with a workaround and a repro for those that fail."""

import contextlib
import time
from dataclasses import replace

from conformance.advice.excerpt import NotLiftableError
from conformance.advice.facts import Facts
from conformance.advice.remedies import Trouble, remedies
from conformance.advice.repro import failure_to_show, render_repro, repro_path
from conformance.errors import UsageError
from conformance.matrix.cell import Cell
from conformance.matrix.known_issues import mark_known
from conformance.results.files import write_atomically
from conformance.results.model import CellResult, Failure, Workaround
from conformance.results.privacy import anonymise
from conformance.running.capacity import warm_groups
from conformance.running.plan import Plan
from conformance.running.verdict import decide, result_of
from conformance.workers.cluster import Cluster
from conformance.workers.group import Outcome, Site
from conformance.workers.messages import Ask, JudgeCell, LocalLink
from conformance.workers.pool import Pool


class Runner:
    def __init__(self, plan: Plan, cluster: Cluster | None = None) -> None:
        self.plan = plan
        self._pool = Pool(Site(plan.servers, plan.scratch, cluster), plan.settings.timeout, warm_groups(plan))

    def run(self, cell: Cell) -> CellResult:
        if cell in self.plan.settled:
            return result_of(cell, *self.plan.settled[cell])
        started, job, settings = time.monotonic(), job_for(self.plan, cell), self.plan.settings
        in_process = not settings.isolate and cell.world_size == 1
        outcome = _judge_here(job) if in_process else self._pool.request(job, job)
        result = decide(cell, job.kernel, outcome)
        result.sources = {} if outcome.mishap else outcome.files
        mark_known(result, self.plan.known_issues)
        anonymise(result, [job.op.folder])
        judged = time.monotonic()
        result.seconds = round(judged - started, 3)
        if result.failing and settings.advise:
            self._advise(job, result)
            result.advice_seconds = round(time.monotonic() - judged, 3)
        return result

    def close(self) -> None:
        self._pool.close()

    def _advise(self, job: JudgeCell, result: CellResult) -> None:
        failure = failure_to_show(result)
        facts = self._pool.request(job, Ask("describe_failure", (job, failure.profile))).answer
        if facts is None:
            return
        result.repro = self._write_repro(job, result, failure, facts)
        # Each attempt on a kernel that hangs would cost the whole timeout again.
        if result.status != "timeout" and self.plan.settings.isolate:
            result.workaround = self._find_workaround(replace(job, first_profile=failure.profile), result, facts)

    def _write_repro(self, job: JudgeCell, result: CellResult, failure: Failure, facts: Facts) -> str | None:
        if (out := self.plan.settings.out) is not None:
            # The verdict matters more than its script; a full disk is reported when the results are written.
            with contextlib.suppress(NotLiftableError, UsageError, OSError):
                script = render_repro(result, failure, facts, job.kernel.env, self.plan.settings.timeout)
                path = repro_path(result.id)
                write_atomically(out / path, script)
                return path
        return None

    def _find_workaround(self, job: JudgeCell, result: CellResult, facts: Facts) -> Workaround | None:
        for remedy in remedies(Trouble.of(result, facts)):
            attempt = replace(job, remedy=remedy.code)
            outcome = self._pool.request(attempt, attempt)
            # A refusal is no cure, though it would not fail the cell.
            if not any(report.refused for report in outcome.reports):
                verdict = decide(job.cell, job.kernel, outcome)
                if verdict.status == "pass":
                    return remedy
                if verdict.status == "timeout":
                    break
        return None


def job_for(plan: Plan, cell: Cell) -> JudgeCell:
    cache, settings = str(plan.scratch / "references"), plan.settings
    return JudgeCell(cell, plan.ops[cell.op], plan.kernel_of(cell), settings.seed, cache, settings.engines)


def _judge_here(job: JudgeCell) -> Outcome:
    # These import torch.
    from conformance.devices import device_named
    from conformance.judging.judge import judge_cell

    return Outcome(list(judge_cell(job, device_named(job.cell.device), LocalLink())))
