"""`conformance bench`."""

import contextlib
from argparse import Namespace
from dataclasses import replace

from conformance.benchmarking.session import BENCHMARK_JSON, time_cells
from conformance.benchmarking.timer import Timer
from conformance.cli.progress import ProgressBar
from conformance.cli.run import open_journal, run_matrix
from conformance.errors import UsageError
from conformance.isolation.cluster import Cluster, supervises
from conformance.matrix.load import Matrix, load_matrix, matrix_of_targets
from conformance.matrix.schema import Selector
from conformance.results.model import CellResult, Results
from conformance.running.drive import drive
from conformance.running.plan import Plan
from conformance.running.recorder import Recorder

# Without these, what is left is each dtype alone, autocast over fp32, and bf16 activations under bf16 autocast.
_UNUSUAL = [
    Selector(dtype=["fp16+fp32"]),
    Selector(dtype=["fp16", "bf16"], autocast=["fp16", "bf16"]),
    Selector(dtype=["bf16+fp32"], autocast=["off", "fp16"]),
]


def execute(arguments: Namespace) -> int:
    matrix = _matrix(arguments)
    if matrix.built_in and not (arguments.dtype or arguments.autocast):
        matrix = replace(matrix, file=matrix.file.model_copy(update={"exclude": _UNUSUAL}))
    status = run_matrix(matrix, arguments, judge_and_time)
    if (kept := arguments.out / BENCHMARK_JSON).exists() and supervises():
        print(f"pytest-benchmark's own results are in {kept}")
    return status


def _matrix(arguments: Namespace) -> Matrix:
    if arguments.op_name is None:
        if arguments.supports:
            raise UsageError("--supports describes the kernel of `bench OP TARGET`; in a matrix, use `supports`")
        return load_matrix(arguments.matrix)
    if arguments.target is None:
        raise UsageError(f"give a kernel after the op, or write --op {arguments.op_name} for the matrix's kernels")
    if arguments.matrix:
        raise UsageError("give either OP TARGET or --matrix")
    return matrix_of_targets(arguments.op_name, [arguments.target], arguments.supports, arguments.products)


def judge_and_time(
    plan: Plan, arguments: Namespace, progress: ProgressBar, cluster: Cluster | None, *, to_rank: bool = False
) -> tuple[Results, bool]:
    """To rank them, only the kernels that pass throughout are timed, on one rank and at one size."""
    offered = {size for sizes in plan.bench_sizes.values() for size in sizes}
    if missing := [size for size in arguments.size if size not in offered]:
        raise UsageError(f"--size {missing[0]}: no selected op has that size in its bench_sizes")
    journal, reused = open_journal(plan, arguments)
    (arguments.out / BENCHMARK_JSON).unlink(missing_ok=True)
    verdicts = {result.id: result for result in reused}

    def judged(result: CellResult) -> None:
        journal.add(result)
        verdicts[result.id] = result
        progress.count(result)

    def timed(result: CellResult) -> None:
        recorder.add(result)
        progress.count(result)

    with Recorder(plan, arguments.out, []) as recorder:
        remaining = [cell for cell in plan.cells if cell.id in recorder.waiting and cell.id not in verdicts]
        progress.begin(len(remaining))
        interrupted = drive(replace(plan, cells=remaining, settled={}), arguments.workers, judged, cluster)
        sizes = ["typical"] if to_rank and "typical" in offered else arguments.size
        if to_rank:
            failing = {each.kernel for each in verdicts.values() if each.failing or each.status == "error"}
            for each in [
                each for each in verdicts.values() if interrupted or each.kernel in failing or each.world_size > 1
            ]:
                recorder.add(verdicts.pop(each.id))
        if not interrupted:
            progress.begin(len(verdicts), "timed")
            with contextlib.closing(Timer(plan, sizes, arguments.threads, cluster)) as timer:
                interrupted = time_cells(plan, timer, verdicts, timed, arguments.out)
    return recorder.results, interrupted
