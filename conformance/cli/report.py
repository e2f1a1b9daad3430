"""`conformance report`."""

from argparse import Namespace

from rich.console import Console

from conformance.report.page import write_page
from conformance.report.terminal import say, show_results
from conformance.results.files import read_results, require_writable
from conformance.results.merge import merge


def execute(arguments: Namespace) -> int:
    runs = merge({str(path): read_results(path) for path in arguments.results})
    require_writable(arguments.out)
    write_page(runs, arguments.out / "index.html")
    console = Console()
    for run in runs:
        show_results(console, run, None)
    say(console, f"Wrote {arguments.out / 'index.html'}")
    return 0
