"""Running cells, one at a time, on warm groups of workers."""

import time
from typing import Any

from conformance.matrix.cell import Cell
from conformance.matrix.known_issues import mark_known
from conformance.results.model import CellResult
from conformance.running.plan import Plan
from conformance.running.verdict import decide, result_of
from conformance.workers.group import Group, Outcome
from conformance.workers.messages import JudgeCell, LocalLink

_MOST_WARM_GROUPS = 4


class Runner:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._cache = plan.scratch / "references"
        self._cache.mkdir(exist_ok=True)
        self._groups: dict[tuple[Any, ...], Group] = {}  # the least recently used first

    def run(self, cell: Cell) -> CellResult:
        if cell in self.plan.settled:
            return result_of(cell, *self.plan.settled[cell])
        started, kernel = time.monotonic(), self.plan.kernel_of(cell)
        job = JudgeCell(cell, self.plan.ops[cell.op], kernel, self.plan.settings.seed, str(self._cache))
        in_process = not self.plan.settings.isolate and cell.world_size == 1
        result = decide(cell, kernel, self._run_here(job) if in_process else self._run_in_group(job))
        result.seconds = round(time.monotonic() - started, 3)
        mark_known(result, self.plan.known_issues)
        return result

    def close(self) -> None:
        while self._groups:
            self._groups.popitem()[1].close()

    def _run_in_group(self, job: JudgeCell) -> Outcome:
        cell, kernel = job.cell, job.kernel
        # Kernels from different modules never share a process: importing one may patch torch.
        key = (kernel.env, kernel.source and (kernel.source.folder, kernel.source.module), cell.device, cell.world_size)
        group = self._groups.pop(key, None)
        if group is None or not group.alive:
            if group:
                group.close()
            if len(self._groups) >= _MOST_WARM_GROUPS:
                self._groups.pop(next(iter(self._groups))).close()
            group = Group(self.plan.servers[kernel.env], self.plan.scratch, cell.device, cell.world_size)
        self._groups[key] = group
        outcome = group.request(job, self.plan.settings.timeout)
        # After an exception a device or a process group may be left in any state.
        if outcome.mishap or any(report.raised for report in outcome.reports):
            self._groups.pop(key).close()
        return outcome

    def _run_here(self, job: JudgeCell) -> Outcome:
        from conformance.judging.judge import judge_cell  # imports torch

        return Outcome(list(judge_cell(job, 0, LocalLink())))
