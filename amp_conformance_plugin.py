"""The pytest plugin. It loads in every project that has this package, so it imports nothing until asked.

It lies outside the package because a project may have a `conformance` package of its own.
"""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("conformance", "mixed-precision conformance")
    group.addoption("--conformance-matrix", metavar="FILE", help="add this matrix's cells to the tests")
    group.addoption("--conformance-seed", metavar="N", type=int, default=0, help="seed of the cells' inputs")
    group.addoption("--conformance-timeout", metavar="SECONDS", type=float, help="a kernel's time in one cell")


def pytest_configure(config: pytest.Config) -> None:
    is_xdist_worker_of_a_run = "conformance_plan" in getattr(config, "workerinput", {})
    if is_xdist_worker_of_a_run or config.getoption("conformance_matrix"):
        try:
            from conformance.running.items import CellPlugin
        except ModuleNotFoundError as error:
            if error.name != "conformance.running":
                raise
            raise pytest.UsageError(
                "--conformance-matrix: this project's own package `conformance` hides amp-conformance's; "
                "use the command `conformance run` instead"
            ) from None

        config.pluginmanager.register(CellPlugin())
