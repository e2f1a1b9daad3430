"""The pytest plugin. It loads in every project that has this package, so it imports nothing until asked.

It lies outside the package because a project may have a `conformance` package of its own.
"""

import importlib
import math
from collections.abc import Generator
from typing import Any

import pytest

running_test: pytest.Item | None = None  # `assert_conforms` looks here


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("conformance", "mixed-precision conformance")
    group.addoption("--conformance-results", metavar="DIR", help="record each assert_conforms, for report and gate")
    group.addoption("--conformance-effort", metavar="FACTOR", type=float, default=1.0, help="multiply each effort")
    group.addoption("--conformance-matrix", metavar="FILE", help="add this matrix's cells to the tests")
    group.addoption("--conformance-seed", metavar="N", type=int, default=0, help="seed of the cells' inputs")
    group.addoption("--conformance-timeout", metavar="SECONDS", type=float, help="a kernel's time in one cell")
    parser.addini("conformance_known_issues", "the assertions' known issues", default="known_issues.yaml")
    parser.addini("conformance_skip", "checks and profiles that every assert_conforms leaves out", type="args")


def pytest_configure(config: pytest.Config) -> None:
    if not 0 < (effort := config.getoption("conformance_effort")) < math.inf:
        raise pytest.UsageError(f"--conformance-effort must be a number above 0, such as 0.1 or 10; got {effort:g}")
    is_xdist_worker_of_a_run = "conformance_plan" in getattr(config, "workerinput", {})
    if is_xdist_worker_of_a_run or config.getoption("conformance_matrix"):
        config.pluginmanager.register(_ours("items", "--conformance-matrix").CellPlugin())
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Waiting(config))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    global running_test
    outer, running_test = running_test, item
    try:
        return (yield)
    finally:
        running_test = outer


class _Waiting:
    """Loads what gathers the assertions once there is one, or at the start if they are to be recorded."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._gathering = config, None

    def pytest_sessionstart(self) -> None:
        if self._config.getoption("conformance_results") and not self._config.getoption("collectonly"):
            self._loaded()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if cells := getattr(report, "conformance_assertions", None):
            self._loaded().add(cells)

    def _loaded(self) -> Any:
        if self._gathering is None:
            self._gathering = _ours("assertions", "--conformance-results").Assertions(self._config)
            self._config.pluginmanager.register(self._gathering)
        return self._gathering


def _ours(module: str, option: str) -> Any:
    try:
        return importlib.import_module(f"conformance.running.{module}")
    except ModuleNotFoundError as error:
        if error.name != "conformance.running":
            raise
        raise pytest.UsageError(
            f"{option}: this project's own package `conformance` hides amp-conformance's; "
            "use the command `conformance run` instead"
        ) from None
