"""Cells as pytest items."""

import pickle
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from conformance.errors import UsageError
from conformance.isolation.cluster import Cluster
from conformance.isolation.lifetime import die_with_parent
from conformance.matrix.load import load_matrix
from conformance.matrix.schema import Selector
from conformance.report.diagnosis import diagnose
from conformance.results.model import CellResult
from conformance.running.launch import new_launcher
from conformance.running.plan import DEFAULT_TIMEOUT, Plan, Settings, make_plan
from conformance.running.runner import Runner
from conformance.running.tested import require_tested
from conformance.spec.cell import Cell


class CellItem(pytest.Item):
    def __init__(self, *, cell: Cell, runner: Runner, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.cell, self.runner = cell, runner
        self.result: CellResult | None = None

    def runtest(self) -> None:
        self.result = result = self.runner.run(self.cell)
        if result.known:
            pytest.xfail(" ".join(known.reason for known in result.known))
        if result.failing or result.status == "error":
            pytest.fail(diagnose(result, self.runner.plan.settings.out), pytrace=False)
        if result.status != "pass":
            pytest.skip(f"{result.status}: {result.reason}")

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class CellCollector(pytest.Collector):
    def __init__(self, *, runner: Runner, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.runner = runner

    def collect(self) -> Iterator[CellItem]:
        for cell in self.runner.plan.cells:
            yield CellItem.from_parent(self, name=cell.id, cell=cell, runner=self.runner)


class CellPlugin:
    """Adds a plan's cells to a session. The controller plans once and hands the plan to each xdist worker."""

    def __init__(self, plan: Plan | None = None, cluster: Cluster | None = None) -> None:
        self._given, self._cluster = plan, cluster

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config = session.config
        if hasattr(config, "workerinput"):
            die_with_parent()
            self.plan: Plan = pickle.loads(config.workerinput["conformance_plan"])
        else:
            self.plan = self._given or _plan_from_options(config)
            if self._given is None:
                config.pluginmanager.register(NothingTestedGuard(self.plan))
        self.runner = Runner(self.plan, self._cluster)
        config.add_cleanup(self.runner.close)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["conformance_plan"] = pickle.dumps(self.plan)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session) and report.passed:
            path = Path(collector.config.getoption("conformance_matrix") or "matrix.yaml").absolute()
            name = path.name
            report.result.append(
                CellCollector.from_parent(collector, name=name, nodeid=name, path=path, runner=self.runner)
            )
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, CellItem) and report.when == "call":
            # xdist carries a report's attributes to the controller.
            if item.result:
                vars(report)["conformance_result"] = item.result.model_dump() | {"sources": item.result.sources}
            item.result = None
        return report


class NothingTestedGuard:
    """Skipped cells alone would let pytest pass where `conformance run` does not."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._complaint = plan, ""
        self._results: list[CellResult] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if dumped := getattr(report, "conformance_result", None):
            self._results.append(CellResult.model_validate(dumped))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._results and session.exitstatus == pytest.ExitCode.OK:
            try:
                require_tested(self._plan, self._results)
            except UsageError as error:
                self._complaint, session.exitstatus = str(error), pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._complaint:
            terminalreporter.write_line(f"conformance: error: {self._complaint}", red=True)


def _plan_from_options(config: pytest.Config) -> Plan:
    out = config.cache.mkdir("conformance") if hasattr(config, "cache") else None
    timeout = config.getoption("conformance_timeout") or DEFAULT_TIMEOUT
    settings = Settings(
        config.getoption("conformance_seed"), timeout, out=out, effort=config.getoption("conformance_effort")
    )
    try:
        matrix = load_matrix(Path(config.getoption("conformance_matrix")))
        launcher = new_launcher()
        config.add_cleanup(launcher.close)
        plan = make_plan(matrix, Selector(), settings, launcher)
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    return plan
