"""Running a plan through pytest and xdist, shut off from the user's own pytest configuration."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from unittest import mock

import pytest

import conformance
from conformance.results.model import FORMAT, CellResult, Results
from conformance.running.items import CellPlugin
from conformance.running.plan import Plan
from conformance.running.verdict import result_of

_MOST_DEFAULT_WORKERS = 8


class Collected:
    def __init__(self, plan: Plan, on_result: Callable[[CellResult], None]) -> None:
        self.cells = {cell.id: cell for cell in plan.cells}
        self.results: dict[str, CellResult] = {}
        self.on_result = on_result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if dumped := getattr(report, "conformance_result", None):
            result = CellResult.model_validate(dumped)
        elif report.failed:
            cell = self.cells[report.nodeid.partition("::")[2]]
            result = result_of(cell, "error", f"the suite failed, not the kernel:\n{report.longreprtext[-2000:]}")
        else:
            return
        self.results[result.id] = result
        self.on_result(result)


def drive(plan: Plan, workers: int | None, on_result: Callable[[CellResult], None]) -> tuple[Results, bool]:
    """The results, and whether the run was interrupted. Cells that it did not reach are `not_run`."""
    to_run = len(plan.cells) - len(plan.settled)
    workers = min(_usable_cores(), _MOST_DEFAULT_WORKERS) if workers is None else workers
    empty = plan.scratch / "pytest"
    empty.mkdir()
    (empty / "pytest.ini").touch()
    arguments = [str(empty), "-c", str(empty / "pytest.ini"), "--noconftest", "--assert=plain", "--capture=no"]
    arguments += ["-p", "conformance.plugin", "-p", "no:cacheprovider", "--basetemp", str(plan.scratch / "temp")]
    if plan.settings.isolate and min(workers, to_run):
        arguments += ["-p", "xdist.plugin", "-n", str(min(workers, to_run)), "--dist", "worksteal"]

    collected, chatter = Collected(plan, on_result), io.StringIO()
    with (
        _own_configuration(),
        contextlib.redirect_stdout(chatter) if plan.settings.isolate else contextlib.nullcontext(),
    ):
        try:
            status = pytest.main(arguments, plugins=[CellPlugin(plan), collected])
        except KeyboardInterrupt:
            status = pytest.ExitCode.INTERRUPTED
    interrupted = status == pytest.ExitCode.INTERRUPTED

    cells = []
    for cell in plan.cells:
        if cell.id in collected.results:
            cells.append(collected.results[cell.id])
        elif cell in plan.settled or interrupted:
            cells.append(result_of(cell, *plan.settled.get(cell, ("not_run", "the run was interrupted"))))
        else:
            cells.append(result_of(cell, "error", f"pytest stopped before this cell:\n{chatter.getvalue()[-2000:]}"))
    results = Results(
        format=FORMAT,
        suite_version=conformance.__version__,
        seed=plan.settings.seed,
        complete=all(cell.id in collected.results or cell in plan.settled for cell in plan.cells),
        environment=plan.environment,
        cells=cells,
    )
    return results, interrupted


@contextlib.contextmanager
def _own_configuration() -> Iterator[None]:
    with mock.patch.dict(os.environ, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="", PYTEST_PLUGINS=""):
        yield


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
