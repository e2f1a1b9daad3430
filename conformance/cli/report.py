"""`conformance report`."""

from argparse import Namespace

from rich.console import Console

from conformance.errors import UsageError
from conformance.matrix.catalog import built_in_names
from conformance.report import sweep, training
from conformance.report.exports import as_csv, as_markdown
from conformance.report.page import write_page
from conformance.report.table import Table
from conformance.report.terminal import say, show_results
from conformance.results.files import (
    RESULTS,
    gather_scripts,
    read_results,
    require_writable,
    results_file,
    write_atomically,
)
from conformance.results.folder import claimed, publish, retire_results
from conformance.results.merge import merge
from conformance.results.privacy import anonymise


def execute(arguments: Namespace) -> int:
    paths, out = [results_file(path) for path in arguments.results], arguments.out
    joining = len(paths) > 1
    try:
        files = {str(path): gather_scripts(read_results(path), path.parent) for path in paths}
        joining |= any(results.shard for results in files.values())
        runs = merge(files)
    except UsageError:
        if joining and (out / RESULTS).resolve() not in {path.resolve() for path in paths}:
            retire_results(out)  # or a gate would take an earlier join for this one
        raise
    for run in runs:
        for cell in run.cells:
            anonymise(cell)
    require_writable(out)
    written = ["index.html", "table.md", "table.csv"]
    if len(runs) == 1 and joining:
        with claimed(out):
            publish(runs[0], out)
        written.append(RESULTS)
    table = Table(runs)
    write_page(table, out / "index.html")
    write_atomically(out / "table.md", as_markdown(table))
    write_atomically(out / "table.csv", as_csv(table))
    console = Console()
    for run in runs:
        of_matrix = [cell for cell in run.cells if not cell.is_swept]
        if of_matrix or not (run.training or run.cells):
            show_results(console, run.model_copy(update={"cells": of_matrix}), None, built_in_names())
        for text, style in (*sweep.as_text(run), *training.as_text(run)):
            say(console, text, style)
    say(console, f"Wrote {', '.join(written)} to {out}")
    return 0
