"""Keeping results.json up to date during a run, so that a kill loses no finished cell."""

import contextlib
import threading
import time
from pathlib import Path
from types import TracebackType

from conformance.errors import UsageError, WriteError
from conformance.results.files import RESULTS, cell_line, read_results, write_results
from conformance.results.model import FORMAT, CellResult, Results, Verdict
from conformance.results.privacy import anonymise
from conformance.running.plan import Plan
from conformance.version import VERSION

PREVIOUS = "results.previous.json"
_REST_PER_WRITE = 20  # times as long as the write took
_UNREACHED = Verdict(status="not_run", reason="the run was interrupted")


class Recorder:
    """Until the run is complete, the folder's last complete results are kept too; a failed write puts them back."""

    def __init__(self, plan: Plan, out: Path, reused: list[CellResult]) -> None:
        self._plan, self._path, self._previous = plan, out / RESULTS, out / PREVIOUS
        self._cells = {c.id: anonymise(CellResult.of(c, plan.settled.get(c, _UNREACHED))) for c in plan.cells}
        self._cells |= {result.id: result for result in reused}
        self._lines = {name: cell_line(result) for name, result in self._cells.items()}
        self.waiting = {cell.id for cell in plan.cells if cell not in plan.settled} - {each.id for each in reused}
        self._news, self._ended = threading.Event(), threading.Event()
        self._writer = threading.Thread(target=self._keep_writing, daemon=True)
        self._failure: UsageError | None = None

    @property
    def results(self) -> Results:
        return Results(
            format=FORMAT,
            suite_version=VERSION,
            seed=self._plan.settings.seed,
            complete=not self.waiting,
            shard=self._plan.shard,
            environment=self._plan.environment,
            cells=list(self._cells.values()),
        )

    def add(self, result: CellResult) -> None:
        if self._failure:
            raise self._failure
        self._cells[result.id], self._lines[result.id] = result, cell_line(result)
        self.waiting.discard(result.id)
        self._news.set()

    def __enter__(self) -> "Recorder":
        self._set_aside = False
        with contextlib.suppress(UsageError):
            self._set_aside = read_results(self._path).complete
        if self._set_aside:
            self._path.replace(self._previous)
        self._write_or_restore()
        self._writer.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._ended.set()
        self._news.set()
        self._writer.join()
        if isinstance(error, WriteError) and self._set_aside:
            self._previous.replace(self._path)
            return
        self._write_or_restore()
        if not self.waiting:
            self._previous.unlink(missing_ok=True)

    def _write_or_restore(self) -> None:
        try:
            self._write()
        except UsageError:
            if self._set_aside:
                self._previous.replace(self._path)
            raise

    def _write(self) -> None:
        # In this order, a cell that arrives in between cannot make a file claim more than it holds.
        write_results(self.results, self._path, list(self._lines.values()))

    def _keep_writing(self) -> None:
        while self._news.wait() and not self._ended.is_set():
            self._news.clear()
            started = time.monotonic()
            try:
                self._write()
            except UsageError as error:
                self._failure = error
                return
            if self._ended.wait((time.monotonic() - started) * _REST_PER_WRITE):
                return
