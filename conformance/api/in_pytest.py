"""An assertion inside a pytest test: its known issues, its failing inputs of last time, and its record."""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Generator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from conformance.api.judge import Judge, Occasion
from conformance.api.judgement import Setting
from conformance.api.options import listed
from conformance.api.progress import Progress
from conformance.api.saving import save_repro
from conformance.checking.verdict import CheckConfig
from conformance.matrix.known_issues import mark_known
from conformance.repro.files import repro_path
from conformance.results.failure import Failure
from conformance.results.files import write_atomically
from conformance.results.model import CellResult, Verdict
from conformance.results.privacy import anonymise
from conformance.running.assertions import in_flight, known_issues, results_folder
from conformance.spec.cell import Cell

_NAME = "conformance.assertions"
_MOST_SUSPECTS = 3


def complaint_of(test: pytest.Item, kernel: Any, options: Mapping[str, Any]) -> str:
    """It is empty unless the test is to fail."""
    if not (plugin := test.config.pluginmanager.get_plugin(_NAME)):
        test.config.pluginmanager.register(plugin := _Asserting(test.config), _NAME)
    assert isinstance(plugin, _Asserting)
    return plugin.complaint_of(test, kernel, options)


class _Asserting:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._folder = config, results_folder(config)
        self._issues, self._cache = known_issues(config)[0], getattr(config, "cache", None)
        self._number = 0  # of the assertion within its test
        self._cells: list[CellResult] = []  # that no report has carried yet

    def complaint_of(self, test: pytest.Item, kernel: Any, options: Mapping[str, Any]) -> str:
        config, self._number = self._config, self._number + 1
        name = test.nodeid + f" #{self._number}" * (self._number > 1)
        judge = Judge(**{**options, "skip": [*listed(options["skip"]), *config.getini("conformance_skip")]})
        progress = functools.partial(Progress, show=self._show)
        before = functools.partial(self._before, test, name)
        try:
            verdict = judge.once(kernel, Occasion(progress, config.getoption("conformance_effort"), before))
            for setting in verdict.settings:
                self._record(test, name, setting)
        finally:
            self._note_in_flight(test)
        return (complaint := verdict.diagnosis()) and (str(verdict) if config.get_verbosity() > 0 else complaint)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report, (cells, self._cells) = (yield), (self._cells, [])
        vars(report)["conformance_assertions"] = [each.model_dump() for each in cells]  # xdist carries it along
        if report.passed and report.when == "call" and (known := [it for each in cells for it in each.known or ()]):
            report.outcome, report.wasxfail = "skipped", " ".join(dict.fromkeys(each.reason for each in known))
        self._number *= report.when != "teardown"
        self._note_in_flight(item)
        return report

    def _before(self, test: pytest.Item, name: str, cell: Cell, config: CheckConfig) -> CheckConfig:
        crashed = CellResult.of(cell := replace(cell, op=name), Verdict(status="pass"))
        crashed.end("crash", Failure(kind="crash", remark="the process that ran this assertion died"))
        self._note_in_flight(test, crashed)
        suspects = self._cache.get(_key(cell.id), []) if self._cache else []
        # A record must be whole, and a known fault must not hide a new one.
        must_be_whole = self._folder or any(issue.selects(crashed) for issue in self._issues)
        return replace(config, suspects=tuple(suspects), stops_at_suspects=not must_be_whole)

    def _record(self, test: pytest.Item, name: str, setting: Setting) -> None:
        cell = setting.cell
        cell.op, cell.id = name, name + cell.id.removeprefix(cell.op)
        mark_known(anonymise(cell), self._issues)
        new = sorted((each for _, each in cell.failures() if each.known is None), key=lambda each: not each.when)
        inputs = list(dict.fromkeys(filter(None, (each.input or each.profile for each in new))))[:_MOST_SUSPECTS]
        if self._cache and inputs != self._cache.get(_key(cell.id), []):
            self._cache.set(_key(cell.id), inputs)
        self._cells.append(cell)
        can_be_saved = new and cell.status != "crash"
        if can_be_saved and (folder := self._folder or (self._cache and self._cache.mkdir("conformance"))):
            script, target = Path(folder, repro_path(cell.id)), f"{test.path}::{test.nodeid.partition('::')[2]}"
            if save_repro(script, setting, new, target, self._number):
                self._cells[-1] = cell.model_copy(update={"repro": repro_path(cell.id)})
                cell.repro = os.path.relpath(script, self._config.invocation_params.dir)

    def _note_in_flight(self, test: pytest.Item, *more: CellResult) -> None:
        if self._folder and (cells := [*self._cells, *more]):
            write_atomically(in_flight(self._folder, test.nodeid), json.dumps([each.model_dump() for each in cells]))
        elif self._folder:
            in_flight(self._folder, test.nodeid).unlink(missing_ok=True)

    def _show(self, line: str) -> None:
        capturing, terminal = map(self._config.pluginmanager.get_plugin, ("capturemanager", "terminalreporter"))
        if terminal and terminal.isatty and not hasattr(self._config, "workerinput"):
            with capturing.global_and_fixture_disabled() if capturing else contextlib.nullcontext():
                self._config.get_terminal_writer().write(line, flush=True)


def _key(cell_id: str) -> str:
    return f"conformance/failing/{hashlib.sha256(cell_id.encode()).hexdigest()[:16]}"
