"""`conformance accept`."""

from argparse import Namespace
from pathlib import Path

from rich.console import Console

from conformance.errors import UsageError
from conformance.gate.accept import entries_for
from conformance.matrix.append import appended
from conformance.matrix.known_issues import mark_known
from conformance.matrix.load import load_matrix
from conformance.report.terminal import say
from conformance.results.files import read_results, write_atomically
from conformance.results.record import count

_DEFAULT_FILE = "known_issues.yaml"


def execute(arguments: Namespace) -> int:
    results, matrix_file, console = read_results(arguments.results), arguments.matrix, Console()
    matrix = load_matrix(matrix_file, known_issues_may_be_absent=True)
    if matrix.file.known_issues is None and "known_issues" in matrix.file.model_fields_set:
        raise UsageError(f"{matrix_file}: known_issues is empty; give it a file's name, such as {_DEFAULT_FILE}")
    if not results.complete:
        raise UsageError(f"{arguments.results}: the run is incomplete; finish it with --resume first")
    issues = [issue for issue in matrix.known_issues if issue.holds_in(results.environment)]
    for cell in results.cells:
        mark_known(cell, issues)
    failing = [cell for cell in results.cells if cell.unexpected]
    kernels = {(kernel.op, kernel.name) for kernel in matrix.kernels}
    for cell in failing:
        if (cell.op, cell.kernel) not in kernels:
            raise UsageError(f"{matrix_file} has no {cell.op} kernel named {cell.kernel!r}; are these its results?")
    if not failing:
        say(console, "There is no unexpected failure to accept.")
        return 0

    entries = entries_for(failing, arguments.reason)
    file: Path = matrix_file.parent / (matrix.file.known_issues or _DEFAULT_FILE)
    edits = {file: appended(file, entries)}
    if matrix.file.known_issues is None:
        edits[matrix_file] = appended(matrix_file, {"known_issues": _DEFAULT_FILE})
    for path, content in edits.items():
        write_atomically(path.resolve(), content)
    also = f", and named that file in {matrix_file}" if matrix_file in edits else ""
    added = count(len(entries), "known issue")
    say(console, f"Added {added} for {count(len(failing), 'failing cell')} to {file}{also}.")
    return 0
