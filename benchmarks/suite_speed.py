"""The suite's own speed, as ratios within one run: python -m benchmarks.suite_speed [--keep DIR]"""

import argparse
import compileall
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil
from tabulate import tabulate

from conformance.cases import linear

ROOT = Path(__file__).parents[1]
CONFORMANCE = [sys.executable, "-m", "conformance"]
SOUND_NORM = """
import torch

def norm(x, shape, weight=None, bias=None, eps=1e-5):
    wide = [None if t is None else t.float() for t in (weight, bias)]
    return torch.nn.functional.layer_norm(x.float(), shape, *wide, eps).to(x.dtype)
"""
# What is left does the work of spawn_test.py: one small input, forward and backward, alone and under DDP.
LIKE_THE_SPAWN_TEST = {
    "skip_profiles": [profile.name for profile in linear.OP.profiles[1:]] + ["search"],
    "skip_checks": ["grad_dtype", "strided", "second_backward", "loss_scale", "no_grad", "frozen", "checkpoint"],
}
FEW_KERNELS = 15  # of 9 cells each
# A sample counts for the first of these that its innermost frames name.
ACTIVITIES = {
    "kernels": ("checking.subject:forward", ":backward"),
    "references": ("oracle.floor:",),
    "comparisons": ("oracle.compare:", "checking.observation:equal", "checking.trial:_same", "checks:_own_check"),
    "inputs": ("oracle.problem:", "checking.subject:__init__"),
    "the cache": ("oracle.cache:",),
    "copies and resets": ("checking.observation:",),
    "messages": ("isolation.worker:gather", "isolation.worker:enter"),
}
USEFUL = ("kernels", "references", "comparisons")


@dataclass
class Watched:
    seconds: float = 0
    first_verdict: float = 0
    total_memory: int = 0  # PSS, summed over all processes
    worker_memory: int = 0  # what the largest worker shares with nobody
    written: int = 0  # bytes, to disk


def seconds(*command, repeats=5):
    def once():
        started = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - started

    return median(once() for _ in range(repeats))


def watch(out, *arguments, memory_every=None, env=None):
    seen, started, last_look = Watched(), time.perf_counter(), 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen([*CONFORMANCE, *map(str, arguments), "--out", out], env=env, **quiet)
    while process.poll() is None:
        time.sleep(0.02 if not seen.first_verdict else 0.1)
        seen.seconds = time.perf_counter() - started
        with contextlib.suppress(FileNotFoundError):
            if not seen.first_verdict and b'"cell"' in (out / ".journal").read_bytes():
                seen.first_verdict = seen.seconds
        if memory_every and seen.seconds > last_look + memory_every:
            last_look = seen.seconds
            look_at_resources(process, seen)
    if process.returncode:
        sys.exit(f"conformance {arguments[0]} exited with status {process.returncode}; see {out}")
    return seen


def look_at_resources(process, seen):
    with contextlib.suppress(psutil.Error):
        held = {each: each.memory_full_info() for each in (process, *process.children(recursive=True))}
        seen.total_memory = max(seen.total_memory, sum(memory.pss for memory in held.values()))
        workers = [memory.uss for each, memory in held.items() if process.pid not in (each.pid, each.ppid())]
        seen.worker_memory = max([seen.worker_memory, *workers])
        # A process's count takes in those of its children that have ended.
        seen.written = max(seen.written, sum(each.io_counters().write_bytes for each in held))


def small_cells(folder, kernels):
    entry = {"op": "linear", "target": "torch.nn.functional:linear", "supports": LIKE_THE_SPAWN_TEST}
    axes = {"dtypes": ["fp32", "fp16", "bf16"], "devices": "cpu", "world_sizes": 2}
    matrix = folder / f"{kernels}.yaml"
    matrix.write_text(json.dumps({**axes, "kernels": [{"name": f"k{n}", **entry} for n in range(kernels)]}))
    return watch(folder / str(kernels), "run", "--matrix", matrix, "-n", 1, memory_every=1)


def profile(samples):
    spent = Counter()
    for line in (line for file in samples.iterdir() for line in file.read_text().splitlines()):
        for stack, amount in json.loads(line).items():
            frames = stack.split()
            named = (name for frame in frames for name, marks in ACTIVITIES.items() if any(m in frame for m in marks))
            # A reference draws its own upstream gradients, and a kernel's module is called from the op's file.
            spent["references" if "oracle.floor:" in stack else next(named, "the rest")] += amount
    return spent


def measure(folder):
    compileall.compile_dir(ROOT / "conformance", quiet=1)  # as an installed copy is
    unit = seconds(sys.executable, "-c", "import torch")

    def in_units(amount):
        return f"{amount / unit:.2f} T" if amount < 10 * unit else f"{amount / unit:.0f} T"

    yield "T", "", f"{unit:.2f} s"
    yield "`--help`", "0.5 T", in_units(seconds(*CONFORMANCE, "--help"))
    (folder / "norm.py").write_text(SOUND_NORM)
    check = ["check", "layer_norm", f"{folder}/norm.py:norm", "--world-size", 1]
    checks = [watch(folder / f"check-{repeat}", *check) for repeat in range(3)]
    yield "`check layer_norm`: first verdict", "2.5 T", in_units(median(each.first_verdict for each in checks))
    yield "`check layer_norm`: all done", "3 T", in_units(median(each.seconds for each in checks))

    spawn = float(subprocess.check_output([sys.executable, ROOT / "benchmarks/spawn_test.py"]))
    few, many = small_cells(folder, FEW_KERNELS), small_cells(folder, 10 * FEW_KERNELS)
    one_more = (many.seconds - few.seconds) / (9 * 9 * FEW_KERNELS)
    yield "One more two-rank cell, against `mp.spawn`", "1/50", f"1/{spawn / one_more:.0f}"
    yield "Ten times the cells: time", "11×", f"{many.seconds / few.seconds:.1f}×"
    yield (
        "Ten times the cells: a worker's private memory",
        "flat",
        f"{few.worker_memory / 1e6:.0f} to {many.worker_memory / 1e6:.0f} MB",
    )

    yield "`run --quick`", "10 T", in_units(watch(folder / "quick", "run", "--quick").seconds)

    (samples := folder / "samples").mkdir()
    sampled = {**os.environ, "SAMPLES": str(samples), "PYTHONPATH": f"{ROOT}/benchmarks/sampler{os.pathsep}{ROOT}"}
    out = folder / "default"
    default = watch(out, "run", "--matrix", ROOT / "matrix.yaml", memory_every=5, env=sampled)
    yield "The default matrix: time", "120 T", in_units(default.seconds)
    yield "The default matrix: memory", "4 GB", f"{default.total_memory / 1e9:.1f} GB"
    yield "The default matrix: written to disk", "1 GB", f"{default.written / 1e9:.2f} GB"
    cells = json.loads((out / "results.json").read_text())["cells"]
    by_op = Counter()
    for cell in cells:
        by_op[cell["op"]] += cell["seconds"] + cell["advice_seconds"]
    slowest = (f"{op} {amount / by_op.total():.0%}" for op, amount in by_op.most_common(8))
    yield "The default matrix: the slowest ops", "", ", ".join(slowest)
    advice, verdicts = (sum(cell[key] for cell in cells) for key in ("advice_seconds", "seconds"))
    yield "The default matrix: time on workarounds and repro scripts", "", f"{advice / (advice + verdicts):.0%}"
    yield "`gate` on its results", "0.5 T", in_units(seconds(*CONFORMANCE, "gate", out, out))
    yield "`report` on its results", "0.5 T", in_units(seconds(*CONFORMANCE, "report", out, "--out", folder / "table"))
    spent = profile(samples)
    useful = sum(spent[name] for name in USEFUL) / spent.total()
    yield "Workers' time in kernels, references and comparisons", "80%", f"{useful:.0%}"
    for name, amount in spent.most_common():
        yield f"Workers' time in {name}", "", f"{amount / spent.total():.0%}, or {in_units(amount)} of one core"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", metavar="DIR", type=Path, help="a new folder to leave the runs in")
    keep = parser.parse_args().keep
    with tempfile.TemporaryDirectory() as scratch:
        (folder := keep.absolute() if keep else Path(scratch, "runs")).mkdir()
        rows = []
        for row in measure(folder):
            print(*row, sep="  ", file=sys.stderr)
            rows.append(row)
    print(tabulate(rows, ["Measure", "Target", "Measured"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
