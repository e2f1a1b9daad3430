"""`conformance list`."""

import sys
from argparse import Namespace

from tabulate import tabulate

from conformance.cli.arguments import FILTERS
from conformance.matrix.expand import parse_filters
from conformance.matrix.load import load_matrix
from conformance.running.plan import Settings, make_plan
from conformance.running.shards import take_shard


def execute(arguments: Namespace) -> int:
    matrix = load_matrix(arguments.matrix)
    filters = parse_filters({axis: getattr(arguments, axis) for axis in FILTERS})
    plan = make_plan(matrix, filters, Settings(), arguments.launcher)
    plan = take_shard(plan, *arguments.shard) if arguments.shard else plan
    reasons = {cell: f"{verdict.status}: {verdict.reason}" for cell, verdict in plan.settled.items()}
    rows = [(cell.id, reasons.get(cell, "")) for cell in plan.cells]
    print(tabulate(rows, tablefmt="plain", disable_numparse=True), flush=True)
    runnable = sum(cell not in plan.settled for cell in plan.cells)
    print(f"{len(plan.cells)} cells, of which {runnable} would run here", file=sys.stderr)
    return 0
