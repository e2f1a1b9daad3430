import argparse
import contextlib
import os
import sys
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import torch
from rich.progress import track
from tabulate import tabulate

from conformance.matrix.load import load_matrix
from conformance.running.launch import new_launcher

from ..support import ROOT, Lab, failed_checks, messages, op_named
from ..zoo.registry import specimens
from .baselines import rejections
from .unmarked import op_file

SUITE = "amp-conformance"
STEP = 7  # cells from one seed to the next, so that a few seeds meet every dtype


def parse_arguments():
    parser = argparse.ArgumentParser(prog="nox -s score --", description="Score the suite on the zoo.")
    parser.add_argument("--seeds", type=int, default=20, help="seeds for each sound kernel (default: 20)")
    parser.add_argument("--fault-seeds", type=int, default=3, help="seeds for each planted fault (default: 3)")
    parser.add_argument(
        "--stride", type=int, default=10, help="each seed runs every Nth cell, in rotation (default: 10)"
    )
    parser.add_argument("--op", action="append", help="only this op; may be repeated")
    parser.add_argument("--without-marks", action="store_true", help="ignore the references' store marks")
    parser.add_argument("--device", default="cpu", help="on a GPU only the cells of one rank run (default: cpu)")
    return parser.parse_args()


def run_zoo(arguments):
    """Each (specimen, seed) with its cells' results. Kernels that share a reference are run one after another."""
    zoo = [each for each in specimens() if each.op in (arguments.op or [each.op])]
    if arguments.without_marks:  # the other faults do not depend on the floor
        zoo = [each for each in zoo if each.check in (None, "forward", "backward")]
    place = {"device": arguments.device}
    if arguments.device != "cpu":
        place["world_size"] = 1
        zoo = [each for each in zoo if each.world_size == 1 and not op_named(each.op).shards]
    runs = [(each, seed) for each in zoo for seed in range(arguments.fault_seeds if each.check else arguments.seeds)]
    batches = defaultdict(list)
    for specimen, seed in runs:
        batches[seed, specimen.op].append((specimen, seed))

    def run_batch(batch):
        def where(each, seed):
            first = STEP * seed % min(arguments.stride, cell_counts[each.op])
            share = {"share": slice(first, None, arguments.stride), "products": each.products}
            return (each.cell if each.check else share) | place

        return [
            (each, seed, lab.cells(ops[each.op], each.target, seed=seed, **where(each, seed))) for each, seed in batch
        ]

    with contextlib.closing(new_launcher()) as launcher, ThreadPoolExecutor(min(os.cpu_count(), 8)) as threads:
        launcher.address()
        lab = Lab(launcher)
        ops = {each.op: op_file(each.op, launcher.scratch) if arguments.without_marks else each.op for each in zoo}
        cell_counts = {
            op: len(lab.plan(load_matrix(ROOT / "matrix.yaml"), op=op, kernel="torch", **place).cells) for op in ops
        }
        for batch in track(threads.map(run_batch, [batches[key] for key in sorted(batches)]), "Scoring", len(batches)):
            yield from batch


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # stock kernels warn about their slow paths
    faults, sound = defaultdict(lambda: defaultdict(list)), defaultdict(lambda: defaultdict(list))
    closest, mistakes = (0.0, ""), 0
    for specimen, seed, results in run_zoo(arguments := parse_arguments()):
        for result in results:
            rejected = specimen.check in failed_checks(result) if specimen.check else result.status != "pass"
            verdicts = {SUITE: rejected}
            if not (arguments.without_marks or op_named(specimen.op).shards):  # the others know one process only
                verdicts |= rejections(specimen, result.dtype, result.autocast, seed)
            for method, verdict in verdicts.items():
                (faults if specimen.check else sound)[method][specimen].append(verdict)
            if rejected != bool(specimen.check):
                mistakes += 1
                print(
                    "false alarm:" if rejected else "missed:",
                    result.id,
                    f"seed {seed}",
                    result.reason or messages(result),
                    flush=True,
                )
            for check in () if specimen.check else result.checks.values():
                for each in check.measurements:
                    closest = max(closest, (each.budget_used, f"{result.id}, {each.profile}, {each.tensor}"))

    def share(verdicts):
        return f"{sum(verdicts):,} of {len(verdicts):,} ({sum(verdicts) / max(len(verdicts), 1):.0%})"

    rows = [
        [
            method,
            share([all(verdicts) for verdicts in faults[method].values()]),
            share([any(verdicts) for verdicts in sound[method].values()]),
            share([verdict for verdicts in sound[method].values() for verdict in verdicts]),
        ]
        for method in list(faults or sound)
    ]
    print(tabulate(rows, ["Method", "Faults caught", "Sound kernels accused", "Sound cells accused"], "github"))
    print(f"The closest sound kernel used {closest[0]:.0%} of its budget: {closest[1]}")
    return bool(mistakes)


sys.exit(main())
