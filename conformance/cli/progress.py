"""A bar in a terminal; in a log, a line at every tenth of the way."""

import sys

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from conformance.results.model import CellResult
from conformance.results.record import count


class ProgressBar:
    def __init__(self, *, live: bool) -> None:
        console = Console(file=sys.stderr)
        columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        self._live = live and console.is_terminal
        self._bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
        self._task = self._bar.add_task("loading torch", total=None)
        self._total = self._done = self._unexpected = 0
        self._verb = ""

    def __enter__(self) -> "ProgressBar":
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._bar.stop()

    def begin(self, total: int, verb: str = "judged") -> None:
        self._total, self._verb = total, verb
        self._done = self._unexpected = 0
        self._bar.update(self._task, description=f"{verb} so far", total=total, completed=0)

    def count(self, result: CellResult) -> None:
        self._done += 1
        self._unexpected += result.unexpected
        done, total, status = self._done, self._total, count(self._unexpected, "unexpected failure")
        self._bar.update(self._task, completed=done, description=f"{self._verb}, {status}")
        if not self._live and done * 10 // total > (done - 1) * 10 // total:
            print(f"[{'#' * (done * 20 // total):<20}] {done}/{total} cells {self._verb}, {status}", file=sys.stderr)
