"""A pytest run's assertions, gathered from all its workers: their results file, and the summary at the end."""

import contextlib
import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from conformance.errors import UsageError
from conformance.matrix.known_issues import KnownIssue, mark_known, read_known_issues, stale_issues
from conformance.report import escape
from conformance.report.page import write_page
from conformance.report.table import Table
from conformance.repro.files import remove_old_repros
from conformance.results.files import RESULTS
from conformance.results.folder import claimed, publish
from conformance.results.model import FORMAT, CellResult, Environment, Results
from conformance.results.record import count
from conformance.spec.severity import SEVERITIES
from conformance.version import VERSION

_MOST_UNTRIED = 3


def results_folder(config: pytest.Config) -> Path | None:
    given = config.getoption("conformance_results")
    return config.invocation_params.dir / given if given else None


def known_issues_file(config: pytest.Config) -> Path:
    return config.rootpath / str(config.getini("conformance_known_issues"))


def known_issues(config: pytest.Config) -> tuple[list[KnownIssue], Environment]:
    """Those that hold here. It imports torch."""
    from conformance.devices.environment import describe_environment

    file = known_issues_file(config)
    issues = [
        each for each in (read_known_issues(file, None, built_in=False) if file.exists() else ()) if each.of_tests
    ]
    environment = describe_environment(sorted({name for each in issues for name in each.packages}))
    environment.tf32, environment.threads = False, 1  # as each assertion pins them
    return [each for each in issues if each.holds_in(environment)], environment


def in_flight(folder: Path, test: str) -> Path:
    """The file with a running test's assertions, the last of them as a crash, in case that is how it ends."""
    return folder / f".{hashlib.sha256(test.encode()).hexdigest()[:16]}.running"


class Assertions:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._folder = config, results_folder(config)
        self._cells: dict[str, CellResult] = {}
        self._lines: list[str] = []
        config.add_cleanup((undo := contextlib.ExitStack()).close)
        try:
            if self._folder:
                undo.enter_context(claimed(self._folder))
                for left_over in self._folder.glob(".*.running"):
                    left_over.unlink()
        except UsageError as error:
            raise pytest.UsageError(str(error).replace("--out", "--conformance-results")) from None

    def add(self, cells: Sequence[dict[str, Any]]) -> None:
        self._cells |= {each["id"]: CellResult.model_validate(each) for each in cells}

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        try:
            issues, environment = known_issues(self._config)
            for crashed in self._folder.glob(".*.running") if self._folder else ():
                if exitstatus != pytest.ExitCode.INTERRUPTED:
                    self.add(json.loads(crashed.read_bytes()))
                crashed.unlink()
            cells = sorted(self._cells.values(), key=lambda each: each.id)
            for cell in cells:
                mark_known(cell, issues)
            self._lines = [*_summary(cells), *_mended(issues, cells)]
            if self._folder:
                has_ended = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) and not session.shouldfail
                self._write(self._folder, cells, environment, complete=has_ended)
        except UsageError as error:
            self._lines, session.exitstatus = [f"error: {error}"], pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("conformance")
        for line in self._lines:
            terminalreporter.write_line(escape.plain(line))

    def _write(self, folder: Path, cells: list[CellResult], environment: Environment, *, complete: bool) -> None:
        issues = os.path.relpath(known_issues_file(self._config).resolve(), folder.resolve())
        run: dict[str, Any] = {"format": FORMAT, "suite_version": VERSION, "seed": 0, "complete": complete}
        publish(results := Results(**run, known_issues=issues, environment=environment, cells=cells), folder)
        write_page(Table([results]), folder / "index.html")
        remove_old_repros(folder, keep={cell.repro for cell in cells if cell.repro})
        self._lines.append(
            f"Wrote {folder / 'index.html'} and {folder / RESULTS}" + ", which is incomplete" * (not complete)
        )


def _summary(cells: Sequence[CellResult]) -> Iterator[str]:
    def outcome(cell: CellResult) -> str:
        return "known to fail" if cell.known else "failed" if cell.failing else "passed" if cell.ran else "not judged"

    outcomes = ", ".join(f"{number} {name}" for name, number in Counter(map(outcome, cells)).most_common())
    yield f"{count(len(cells), 'verdict')}: {outcomes}" if cells else "No assert_conforms ran."
    faults = [failures for cell in cells for failures in cell.faults().values()]
    for label, is_known in (("New", False), ("Known", True)):
        worst = Counter(
            next(each for each in SEVERITIES if each in {it.severity or SEVERITIES[0] for _, it in failures})
            for failures in faults
            if (failures[0][1].known is not None) == is_known
        )
        if worst:
            yield f"{label} faults: " + ", ".join(f"{worst[each]} {each}" for each in SEVERITIES if worst[each])
    untried = [each for cell in cells if cell.status == "pass" for each in cell.untried]
    for name, times in Counter(each.name for each in untried).most_common(_MOST_UNTRIED):
        yield f"Untried in {count(times, 'verdict')}, as in {next(each for each in untried if each.name == name)}"


def _mended(issues: Sequence[KnownIssue], cells: Sequence[CellResult]) -> Iterator[str]:
    for issue in issues:
        each_test = (issue.without_ops({*issue.entry.op} - {test}) for test in issue.entry.op)
        if tests := [stale.entry.op[0] for stale in stale_issues(each_test, cells)]:
            rest = "it" if len(tests) == len(issue.entry.op) else ", ".join(tests)
            yield f"Mended: the known issue at {issue.place} no longer fails, so remove {rest}. {issue.entry.reason}"
