"""Running cells, one at a time, with a workaround and a repro for those that fail."""

import contextlib
import time
from dataclasses import replace
from functools import partial

from conformance.checking.advice import advise_on
from conformance.checking.verdict import CheckConfig, decide
from conformance.errors import UsageError
from conformance.isolation.cluster import Cluster
from conformance.isolation.group import Site
from conformance.isolation.pool import Pool
from conformance.matrix.known_issues import mark_known
from conformance.repro.files import repro_path
from conformance.results.files import write_atomically
from conformance.results.model import CellResult, Status, Verdict
from conformance.results.privacy import anonymise
from conformance.running.capacity import warm_groups
from conformance.running.jobs import CellJob, handler_request
from conformance.running.plan import Plan
from conformance.running.sharing import Examiner, reports_in
from conformance.spec.cell import Cell


class Runner:
    def __init__(self, plan: Plan, cluster: Cluster | None = None) -> None:
        self.plan = plan
        self._pool = Pool(Site(plan.servers, plan.scratch, cluster), plan.settings.timeout, warm_groups(plan))
        self._examiner = Examiner(self._pool, plan)
        self._remedied: dict[tuple[Cell, str | None], Status] = {}

    def run(self, cell: Cell) -> CellResult:
        if cell in self.plan.settled:
            return CellResult.of(cell, self.plan.settled[cell])
        started, job, settings = time.monotonic(), self.plan.job(cell), self.plan.settings
        result = self._check(job) if settings.isolate or cell.world_size > 1 else _check_here(job)
        result.notes += ["only the everyday profiles ran"] * (settings.quick and result.ran)
        result.grade(self.plan.op_notes[cell.op].severities, otherwise="at_scale")  # those are from --size
        anonymise(result, [job.op.folder])
        mark_known(result, self.plan.known_issues)  # in the words that `accept` reads
        judged = time.monotonic()
        result.seconds = round(judged - started, 3)
        if result.failing and settings.advise:
            self._advise(job, result)
            result.advice_seconds = round(time.monotonic() - judged, 3)
        return result

    def close(self) -> None:
        self._pool.close()

    def _check(self, job: CellJob) -> CellResult:
        outcome = self._examiner.outcome(job)
        reports, mishap = reports_in(outcome), outcome.mishap
        if mishap and mishap.status == "error":
            failure = mishap.failure
            where = f' on profile "{failure.profile}"' if failure.profile else ""
            reason = f"the suite failed{where}, not the kernel: {failure.message}\n{failure.detail or ''}"
            return CellResult.of(job.cell, Verdict(status="error", reason=reason))
        if mishap and not outcome.started:
            reason = f"{job.cell.world_size} ranks cannot work together here: {mishap.failure.message}"
            return CellResult.of(job.cell, Verdict(status="not_run", reason=reason))
        ending = (mishap.status, mishap.failure) if mishap else None
        result = CellResult.of(job.cell, decide(reports, job.config, ending))
        for files in (item for item in outcome.items if isinstance(item, dict) and not mishap):
            result.sources |= files
        return result

    def _advise(self, job: CellJob, result: CellResult) -> None:
        def attempt(config: CheckConfig) -> Verdict:
            return self._check(replace(job, config=config))

        settings = self.plan.settings
        if not (
            advice := self._pool.request(job.group, handler_request("advise", job, result, settings.timeout)).answer
        ):
            return
        symptoms, script = advice
        if settings.out:
            # The verdict matters more than its script; a full disk is reported when the results are written.
            with contextlib.suppress(UsageError):
                write_atomically(settings.out / repro_path(result.id), script)
                result.repro = repro_path(result.id)
        # Each attempt on a kernel that hangs would cost the whole timeout again.
        if result.status != "timeout" and settings.isolate:
            onsets = (
                job.cell.world_size == 1 or job.cell.op in self.plan.sharded_ops
            )  # further ranks would find the same
            advise_on(result, symptoms, job.config, attempt, partial(self._try_remedy, job, result), onsets=onsets)

    def _try_remedy(self, job: CellJob, failed: CellResult, config: CheckConfig) -> Verdict:
        """Several ranks try it where each check first failed. For the other profiles, one rank stands in."""
        if job.cell.world_size == 1:
            return self._try_alone(job, config)
        if job.cell.op in self.plan.sharded_ops:  # one rank poses another problem
            return self._check(replace(job, config=config))
        firsts = {name: failure.profile for name, failure in reversed(list(failed.failures()))}
        some = tuple(filter(None, [config.first_profile, *firsts.values(), *list(failed.profiles)[:1]]))
        verdict = self._check(replace(job, config=replace(config, only_profiles=some)))
        if verdict.status != "pass" or self._try_alone(job, config).status == "pass":
            return verdict
        return self._check(replace(job, config=config))  # the kernel may need a group

    def _try_alone(self, job: CellJob, config: CheckConfig) -> Verdict:
        alone = replace(job.cell, world_size=1)
        if (key := (alone, config.remedy)) not in self._remedied:
            self._remedied[key] = self._check(replace(job, cell=alone, config=config)).status
        return Verdict(status=self._remedied[key])


def _check_here(job: CellJob) -> CellResult:
    # These import torch.
    from conformance.checking.engine import check_kernel
    from conformance.devices import device_named
    from conformance.loading import load_kernel
    from conformance.running.handlers import task_of

    task = task_of(job)
    verdict = check_kernel(load_kernel(job.kernel, task.op), task, device_named(job.cell.device), advise=False)
    return CellResult.of(job.cell, verdict)
