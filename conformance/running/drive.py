"""Running a plan through pytest and xdist, shut off from the user's own pytest configuration."""

import contextlib
import io
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from unittest import mock

import pytest

from conformance.errors import RankLostError, UsageError
from conformance.isolation.cluster import Cluster
from conformance.results.model import CellResult, Verdict
from conformance.results.privacy import anonymise
from conformance.running import capacity
from conformance.running.items import CellPlugin
from conformance.running.plan import Plan
from conformance.spec.cell import Cell


class Collected:
    def __init__(self, plan: Plan, on_result: Callable[[CellResult], None]) -> None:
        self.unheard = {cell.id: cell for cell in plan.cells}
        self.on_result = on_result
        self.failure: UsageError | None = None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        try:
            if dumped := getattr(report, "conformance_result", None):
                del self.unheard[dumped["id"]]
                self.on_result(CellResult.model_validate(dumped))
            elif report.failed:
                self.lose(report.nodeid.partition("::")[2], f"the suite failed, not the kernel:\n{report.longreprtext}")
        except UsageError as error:
            self.failure = error
            pytest.exit(str(error))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[object]) -> None:
        if call.excinfo and isinstance(call.excinfo.value, RankLostError):
            self.failure = call.excinfo.value
            pytest.exit(str(self.failure))

    def lose(self, cell_id: str, reason: str) -> None:
        if cell := self.unheard.pop(cell_id, None):
            first, _, rest = reason.partition("\n")
            lost = Verdict(status="error", reason=f"{first}\n{rest[-2000:]}")
            self.on_result(anonymise(CellResult.of(cell, lost)))


def drive(plan: Plan, workers: int | None, on_result: Callable[[CellResult], None], cluster: Cluster | None) -> bool:
    """Run every cell of the plan, unless the run is interrupted; return whether it was."""
    if not plan.cells:
        return False
    workers = 0 if cluster else capacity.workers(plan, workers)
    arguments = [str(plan.scratch / "pytest"), "-p", "amp_conformance_plugin"]
    arguments += ["-qq", "--no-summary", "--tb=native"]  # the command tells of each failure itself
    if plan.settings.isolate and workers > 1:
        arguments += ["-p", "xdist.plugin", "-n", str(workers), "--dist", "worksteal"]

    collected, chatter = Collected(plan, on_result), io.StringIO()
    with contextlib.redirect_stdout(chatter) if plan.settings.isolate else contextlib.nullcontext():
        status = isolated_pytest(plan, arguments, [CellPlugin(_sharing_references(plan), cluster), collected])
    if collected.failure:
        raise collected.failure
    if status == pytest.ExitCode.INTERRUPTED:
        return True
    for cell_id in list(collected.unheard):
        collected.lose(cell_id, f"pytest stopped before this cell:\n{chatter.getvalue()}")
    return False


def _sharing_references(plan: Plan) -> Plan:
    """An op's kernels take turns, dtype by dtype, so that they meet the references while those are still cached."""
    turns: dict[tuple[object, ...], dict[object, list[Cell]]] = defaultdict(lambda: defaultdict(list))
    processes = defaultdict(set)
    for cell in plan.cells:
        kernel = plan.kernels[cell.op, cell.kernel]
        processes[cell.op].add(process := (kernel.tenant, kernel.env, cell.device))
        # Elsewhere a worker is slow to start, and few stay warm.
        turns[cell.op, cell.device, cell.dtype if cell.device == "cpu" else ""][process].append(cell)
    cells = [
        cell
        for turn in turns.values()
        for together in turn.values()
        for cell in sorted(
            together, key=lambda cell: (cell.dtype, cell.autocast not in ("off", cell.dtype[:4]), cell.autocast)
        )
    ]
    return replace(plan, cells=cells, lone_ops=frozenset(op for op, each in processes.items() if len(each) == 1))


def isolated_pytest(plan: Plan, arguments: Sequence[str], plugins: Sequence[object]) -> int:
    (empty := plan.scratch / "pytest").mkdir(exist_ok=True)
    (empty / "pytest.ini").touch()
    own = ["-c", str(empty / "pytest.ini"), "--noconftest", "--assert=plain", "--capture=no"]
    own += ["-p", "no:cacheprovider", "--basetemp", str(plan.scratch / "temp")]
    unset = dict.fromkeys(["PYTEST_ADDOPTS", "PYTEST_PLUGINS", "PYTEST_XDIST_WORKER"], "")
    with mock.patch.dict(os.environ, unset, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"):
        try:
            return pytest.main([*arguments, *own], plugins=plugins)
        except KeyboardInterrupt:
            return pytest.ExitCode.INTERRUPTED
