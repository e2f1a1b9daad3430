"""`conformance run`, and what `check` and `bench` share with it."""

import functools
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace

from rich.console import Console

from conformance.cli.arguments import FILTERS
from conformance.cli.progress import ProgressBar
from conformance.cli.torchrun import take_part
from conformance.errors import UsageError
from conformance.isolation.cluster import Cluster, under_torchrun
from conformance.matrix.catalog import built_in_names
from conformance.matrix.expand import parse_filters, select_axes
from conformance.matrix.known_issues import KnownIssue, stale_issues, strangers
from conformance.matrix.load import Matrix, load_matrix
from conformance.report.page import write_page
from conformance.report.table import Table
from conformance.report.terminal import say, show_results
from conformance.repro.files import remove_old_repros
from conformance.results.files import RESULTS, gather_scripts
from conformance.results.folder import claimed
from conformance.results.model import CellResult, Results
from conformance.results.record import count
from conformance.running.drive import drive
from conformance.running.journal import Journal
from conformance.running.plan import DEFAULT_TIMEOUT, Plan, Settings, make_plan
from conformance.running.recorder import Recorder
from conformance.running.shards import take_shard
from conformance.running.tested import require_tested

# Runs a plan's cells, and returns their results and whether it was interrupted.
Work = Callable[[Plan, Namespace, ProgressBar, Cluster | None], tuple[Results, bool]]
Epilogue = Callable[[Console, Results], None]


def execute(arguments: Namespace) -> int:
    return run_matrix(load_matrix(arguments.matrix), arguments, judge)


def run_matrix(matrix: Matrix, arguments: Namespace, work: Work, epilogue: Epilogue = lambda *_: None) -> int:
    run = functools.partial(_run, matrix, arguments, work, epilogue)
    return take_part(matrix, run, arguments.launcher) if under_torchrun() else run(None)


def _run(matrix: Matrix, arguments: Namespace, work: Work, epilogue: Epilogue, cluster: Cluster | None) -> int:
    filters, out = parse_filters({axis: getattr(arguments, axis) for axis in FILTERS}), arguments.out
    if arguments.quick:
        if filters.world_size not in (None, [1]) or arguments.engine or 1 not in select_axes(matrix, filters)[3]:
            raise UsageError("--quick runs on one rank, so it needs world size 1 and takes no other, and no --engine")
        filters = filters.model_copy(update={"world_size": [1]})
    for device in arguments.require:
        if device not in select_axes(matrix, filters)[2]:
            raise UsageError(f"--require {device}: the matrix and filters select no {device} cell")
    settings = Settings(
        seed=arguments.seed,
        timeout=arguments.timeout or DEFAULT_TIMEOUT,
        isolate=not arguments.no_isolate,
        advise=not arguments.no_advice,
        out=out.absolute(),
        engines=tuple(arguments.engine),
        sizes=tuple(dict.fromkeys(getattr(arguments, "profile_sizes", ()))),
        quick=arguments.quick,
        effort=arguments.effort,
    )
    with ProgressBar(live=settings.isolate) as progress:
        whole = make_plan(matrix, filters, settings, arguments.launcher, cluster.machines if cluster else 1)
        plan = take_shard(whole, *arguments.shard) if arguments.shard else whole
        with claimed(out):
            results, interrupted = work(plan, arguments, progress, cluster)
            write_page(Table([gather_scripts(results, out)]), out / "index.html")
            if not interrupted:
                remove_old_repros(out, keep={cell.repro for cell in results.cells if cell.repro})

    console = Console()
    show_results(console, results, out, built_in_names())
    epilogue(console, results)
    if interrupted:
        say(console, f"Wrote the finished cells to {out / RESULTS}. Add --resume to run the rest.")
        return 130
    other_shards = list(set(whole.cells) - set(plan.cells) - set(whole.settled))
    # A narrowed run may leave out just the cells that a built-in entry is about.
    everything = matrix.built_in and not matrix.file.exclude and not any(getattr(filters, axis) for axis in FILTERS)
    judged = [
        issue for issue in plan.known_issues if not (settings.quick or any(map(issue.entry.selects, other_shards)))
    ]
    stale = stale_issues([issue for issue in judged if everything or not issue.built_in], results.cells)
    misnamed = list(strangers(matrix.known_issues, matrix.kernels))
    _show_stale(console, stale, misnamed)
    say(console, f"Wrote {out / RESULTS} and {out / 'index.html'}")

    require_tested(plan, results.cells, other_shards, arguments.require)
    strictly_stale = getattr(arguments, "strict", False) and (misnamed or any(not each.built_in for each in stale))
    return 1 if strictly_stale or any(cell.unexpected for cell in results.cells) else 0


def open_journal(plan: Plan, arguments: Namespace) -> tuple[Journal, list[CellResult]]:
    """With the results that --resume reuses."""
    journal = Journal(plan, arguments.out)
    reused, causes = journal.reusable() if arguments.resume else ([], [])
    if arguments.resume:
        print("; ".join([f"Resuming with {count(len(reused), 'finished cell')}", *causes]), file=sys.stderr)
    journal.start()
    return journal, reused


def judge(plan: Plan, arguments: Namespace, progress: ProgressBar, cluster: Cluster | None) -> tuple[Results, bool]:
    journal, reused = open_journal(plan, arguments)
    with Recorder(plan, arguments.out, reused) as recorder:

        def record(result: CellResult) -> None:
            journal.add(result)
            recorder.add(result)
            progress.count(result)

        remaining = [cell for cell in plan.cells if cell.id in recorder.waiting]
        progress.begin(len(remaining))
        interrupted = drive(replace(plan, cells=remaining, settled={}), arguments.workers, record, cluster)
    return recorder.results, interrupted


def _show_stale(console: Console, stale: Sequence[KnownIssue], misnamed: Sequence[tuple[KnownIssue, str]]) -> None:
    for issue, hint in misnamed:
        say(console, f"stale known issue at {issue.place}: {hint}", "yellow")
    for issue in stale:
        text = f"stale known issue at {issue.place}, which matches no failure of its cells: {issue.entry.reason}"
        say(console, text, "yellow")
