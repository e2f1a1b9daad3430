"""`conformance sweep`."""

from argparse import Namespace
from fnmatch import fnmatchcase

from conformance import memory
from conformance.cli.progress import ProgressBar
from conformance.errors import UsageError, suggestion
from conformance.isolation.group import Site
from conformance.report import sweep as sweep_view
from conformance.report.page import write_page
from conformance.report.table import Table
from conformance.report.terminal import show_paragraphs
from conformance.results.folder import claimed, publish
from conformance.results.model import FORMAT, Results
from conformance.running.availability import Surveyor
from conformance.running.capacity import cores
from conformance.running.plan import DEFAULT_TIMEOUT
from conformance.sweeping.sweep import HANDLERS, known_issues, sweep
from conformance.version import VERSION


def execute(arguments: Namespace) -> int:
    launcher, out = arguments.launcher, arguments.out
    surveyor = Surveyor(launcher, DEFAULT_TIMEOUT)
    names = _chosen(surveyor.ask("PyTorch's operators", f"{HANDLERS}:operator_names"), arguments.op)
    environment = surveyor.ask("environment", "describe_environment", [])
    issues = [issue for issue in known_issues() if issue.holds_in(environment)]
    workers = max(1, min(arguments.workers or min(8, cores()), len(names), memory.most_ranks()))
    results = Results(
        format=FORMAT, suite_version=VERSION, seed=arguments.seed, complete=False, environment=environment, cells=[]
    )
    with claimed(out), ProgressBar(live=True) as progress:
        progress.begin(len(names) * len(sweep_view.COLUMNS))
        try:
            for cell in sweep(names, Site(launcher.addresses, launcher.scratch), workers, arguments.seed, issues):
                results.cells.append(cell)
                progress.count(cell)
            results.complete = True
        finally:
            publish(results, out)
        write_page(Table([results]), out / "index.html")
    show_paragraphs(results, sweep_view.as_text(results), out)
    if all(cell.status == "not_run" for cell in results.cells):
        raise UsageError(f"nothing was tested: {results.cells[0].op}: {results.cells[0].reason}")
    return int(any(cell.unexpected for cell in results.cells))


def _chosen(names: list[str], patterns: list[str]) -> list[str]:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            last = pattern.rpartition(".")[2]  # users write torch.cumsum and F.relu
            meant = next((name for name in sorted(names, key=len) if name.rpartition(".")[2] == last), pattern)
            raise UsageError(f"--op: there is no operator {pattern!r}{suggestion(meant, names)}")
    return [name for name in names if not patterns or any(fnmatchcase(name, each) for each in patterns)]
