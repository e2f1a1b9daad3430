"""Keeping results.json up to date during a run, so that a kill loses no finished cell."""

import threading
from pathlib import Path
from types import TracebackType

from conformance.errors import UsageError
from conformance.results.files import cell_line
from conformance.results.folder import publish
from conformance.results.model import FORMAT, CellResult, Results, Verdict
from conformance.results.privacy import anonymise
from conformance.running.plan import Plan
from conformance.running.shards import with_code_of
from conformance.version import VERSION

_BYTES_PER_SECOND = 200_000  # the whole file is written each time, so a large one is written less often
_UNREACHED = Verdict(status="not_run", reason="the run was interrupted")


class Recorder:
    def __init__(self, plan: Plan, out: Path, reused: list[CellResult]) -> None:
        self._plan, self._out, self._shard = plan, out, plan.shard
        self._cells = {c.id: anonymise(CellResult.of(c, plan.settled.get(c, _UNREACHED))) for c in plan.cells}
        self._lines = {name: cell_line(result) for name, result in self._cells.items()}
        self.waiting = {cell.id for cell in plan.cells if cell not in plan.settled}
        self._news, self._ended = threading.Event(), threading.Event()
        self._writer = threading.Thread(target=self._keep_writing, daemon=True)
        self._failure: UsageError | None = None
        for result in reused:
            self.add(result)

    @property
    def results(self) -> Results:
        return Results(
            format=FORMAT,
            suite_version=VERSION,
            seed=self._plan.settings.seed,
            complete=not self.waiting,
            partial=self._plan.settings.quick,
            shard=self._shard,
            environment=self._plan.environment,
            ops=self._plan.op_notes,
            cells=list(self._cells.values()),
        )

    def add(self, result: CellResult) -> None:
        if self._failure:
            raise self._failure
        if self._shard:
            self._shard = with_code_of(result, self._shard, self._plan.folder)
        self._cells[result.id], self._lines[result.id] = result, cell_line(result)
        self.waiting.discard(result.id)
        self._news.set()

    def __enter__(self) -> "Recorder":
        self._write()
        self._writer.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._ended.set()
        self._news.set()
        self._writer.join()
        self._write()

    def _write(self) -> None:
        # In this order, a cell that arrives in between cannot make a file claim more than it holds.
        publish(self.results, self._out, list(self._lines.values()))

    def _keep_writing(self) -> None:
        while self._news.wait() and not self._ended.is_set():
            self._news.clear()
            try:
                self._write()
            except UsageError as error:
                self._failure = error
                return
            if self._ended.wait(sum(map(len, list(self._lines.values()))) / _BYTES_PER_SECOND):
                return
