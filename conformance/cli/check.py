"""`conformance check`."""

import functools
from argparse import Namespace
from collections import defaultdict

from rich.console import Console
from tabulate import tabulate

from conformance.cli.bench import judge_and_time
from conformance.cli.run import judge, run_matrix
from conformance.matrix.load import matrix_of_targets
from conformance.report.terminal import say
from conformance.results.model import CellResult, Results


def execute(arguments: Namespace) -> int:
    matrix = matrix_of_targets(arguments.op_name, arguments.target, arguments.supports, arguments.products)
    if len(matrix.kernels) == 1:
        return run_matrix(matrix, arguments, judge)
    arguments.size, arguments.threads = [], 1
    return run_matrix(matrix, arguments, functools.partial(judge_and_time, to_rank=True), _show_ranking)


def _show_ranking(console: Console, results: Results) -> None:
    timed: dict[tuple[str, ...], list[CellResult]] = defaultdict(list)
    for cell in (cell for cell in results.cells if cell.timings and cell.status == "pass"):
        timed[cell.dtype, f"autocast {cell.autocast}", cell.device, cell.timings[-1].phase].append(cell)
    for setting, cells in timed.items():
        timings = sorted(((cell.timings[-1], cell.kernel) for cell in cells), key=lambda each: each[0].median)
        rows = [
            [place, kernel, f"{1e3 * timing.median:.3g} ms", f"{timing.speedup:.2f}× {timing.control}"]
            for place, (timing, kernel) in enumerate(timings, 1)
        ]
        say(console, f"\nThose that pass, fastest first · {' · '.join(setting)}")
        say(console, tabulate(rows, ["", "kernel", "time", "speed"], disable_numparse=True))
    if not timed:
        say(console, "No kernel was timed: that needs one that passes all its cells, on one rank.")
