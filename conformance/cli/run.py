"""`conformance run` and `conformance check`."""

import contextlib
from argparse import Namespace

from rich.console import Console

from conformance.advice.repro import remove_old_repros
from conformance.cli.arguments import FILTERS
from conformance.cli.progress import ProgressBar
from conformance.errors import UsageError
from conformance.matrix.expand import parse_filters
from conformance.matrix.known_issues import stale_issues
from conformance.matrix.load import load_matrix, single_kernel_matrix
from conformance.report.page import write_page
from conformance.report.terminal import say, show_results
from conformance.results.files import require_writable, write_results
from conformance.results.model import Results
from conformance.running.drive import drive
from conformance.running.plan import DEFAULT_TIMEOUT, Plan, Settings, make_plan
from conformance.workers.launcher import Launcher


def execute(arguments: Namespace) -> int:
    if arguments.command == "check":
        matrix = single_kernel_matrix(arguments.op_name, arguments.target, arguments.supports)
    else:
        matrix = load_matrix(arguments.matrix)
    filters = parse_filters({axis: getattr(arguments, axis) for axis in FILTERS})
    settings = Settings(
        arguments.seed,
        arguments.timeout or DEFAULT_TIMEOUT,
        not arguments.no_isolate,
        not arguments.no_advice,
        arguments.out.absolute(),
    )
    with contextlib.closing(Launcher()) as launcher, ProgressBar(live=settings.isolate) as progress:
        plan = make_plan(matrix, filters, settings, launcher)
        require_writable(arguments.out)
        progress.begin({cell.id for cell in plan.cells if cell not in plan.settled})
        results, interrupted = drive(plan, arguments.workers, progress.count)

    write_results(results, arguments.out / "results.json")
    write_page([results], arguments.out / "index.html")
    remove_old_repros(arguments.out, keep={cell.repro for cell in results.cells if cell.repro})
    console = Console()
    show_results(console, results, arguments.out)
    stale = [] if interrupted else stale_issues(plan.known_issues, results.cells)
    # A narrowed run may leave out just the cells that a built-in entry is about.
    whole = matrix.built_in and not any(getattr(filters, axis) for axis in FILTERS)
    for issue in stale:
        if whole or not issue.built_in:
            say(
                console,
                f"stale known issue at {issue.place}, which matches no failure of its cells: {issue.entry.reason}",
                "yellow",
            )
    say(console, f"Wrote {arguments.out / 'results.json'} and {arguments.out / 'index.html'}")

    if interrupted:
        return 130
    _require_tested(plan, results)
    strictly_stale = getattr(arguments, "strict", False) and any(not issue.built_in for issue in stale)
    return int(strictly_stale or any(cell.unexpected for cell in results.cells))


def _require_tested(plan: Plan, results: Results) -> None:
    if faults := [cell for cell in results.cells if cell.status == "error"]:
        raise UsageError(f"{len(faults)} of the cells could not be judged, starting with {faults[0].id}")
    scopes = {"no cell ran": results.cells}
    for kernel in plan.kernels.values():
        own = [cell for cell in results.cells if (cell.op, cell.kernel) == (kernel.op, kernel.name)]
        if own and not kernel.built_in:
            scopes[f"no {kernel.op} cell of the kernel {kernel.name!r} ran"] = own
    for complaint, cells in scopes.items():
        if not any(cell.ran for cell in cells):
            raise UsageError(f"nothing was tested: {complaint}: {cells[0].reason}")
