"""`conformance accept`."""

import os
from argparse import Namespace
from pathlib import Path

from rich.console import Console

from conformance.errors import UsageError
from conformance.gate.accept import entries_for
from conformance.matrix.append import appended
from conformance.matrix.known_issues import KnownIssue, mark_known, read_known_issues
from conformance.matrix.load import load_matrix
from conformance.report.terminal import say
from conformance.results.files import read_results, results_file, write_atomically
from conformance.results.model import Results
from conformance.results.record import count

_DEFAULT_FILE = "known_issues.yaml"
# The file for the entries, those that count already, and what other files need added.
Destination = tuple[Path, list[KnownIssue], dict[Path, dict[str, str]]]


def execute(arguments: Namespace) -> int:
    results, console = read_results(arguments.results), Console()
    if not results.complete:
        way = "run all the tests" if results.known_issues else "finish it with --resume"
        raise UsageError(f"{arguments.results}: the run is incomplete; {way} first")
    file, issues, edits = (_of_tests if results.known_issues else _of_a_matrix)(results, arguments)
    for cell in results.cells:
        mark_known(cell, [issue for issue in issues if issue.holds_in(results.environment)])
    if not (failing := [cell for cell in results.cells if cell.unexpected]):
        say(console, "There is no unexpected failure to accept.")
        return 0
    entries = entries_for(failing, arguments.reason)
    for path, content in (
        {file: appended(file, entries)} | {it: appended(it, more) for it, more in edits.items()}
    ).items():
        write_atomically(path.resolve(), content)
    also = "".join(f", and named that file in {path}" for path in edits)
    added = count(len(entries), "known issue")
    say(console, f"Added {added} for {count(len(failing), 'failing cell')} to {file}{also}.")
    return 0


def _of_tests(results: Results, arguments: Namespace) -> Destination:
    file = Path(os.path.relpath(results_file(arguments.results).resolve().parent / str(results.known_issues)))
    if file.suffix not in (".yaml", ".yml") or not file.resolve().is_relative_to(Path.cwd().resolve()):
        raise UsageError(f"{file} is no YAML file within this folder; run this where pytest's configuration lies")
    return file, read_known_issues(file, None, built_in=False) if file.exists() else [], {}


def _of_a_matrix(results: Results, arguments: Namespace) -> Destination:
    matrix = load_matrix(matrix_file := arguments.matrix, known_issues_may_be_absent=True)
    if matrix.file.known_issues is None and "known_issues" in matrix.file.model_fields_set:
        raise UsageError(f"{matrix_file}: known_issues is empty; give it a file's name, such as {_DEFAULT_FILE}")
    kernels, issues = {(each.op, each.name) for each in matrix.kernels}, matrix.known_issues
    for cell in (cell for cell in results.cells if (cell.op, cell.kernel) not in kernels):
        mark_known(cell, [issue for issue in issues if issue.holds_in(results.environment)])
        if cell.unexpected:
            raise UsageError(f"{matrix_file} has no {cell.op} kernel named {cell.kernel!r}; are these its results?")
    edits = {} if matrix.file.known_issues else {matrix_file: {"known_issues": _DEFAULT_FILE}}
    return matrix_file.parent / (matrix.file.known_issues or _DEFAULT_FILE), issues, edits
