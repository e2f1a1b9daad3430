"""Judges these kernels and the library styles on a device: python -m tests.gpu_kernels [-n N] [NAME...]

A name is that of a module, or MODULE.CASE. Each case has a process of its own, since a fault may break the device.
"""

import argparse
import importlib
import multiprocessing
import os
import pkgutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import judge

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch", "torch._dynamo", "conformance.api.verify", "tests.library_styles"])


def cases_in(name):
    if "." in name:
        return [name]
    if name == "library_styles":
        return [f"{name}.{each}" for each in importlib.import_module("tests.library_styles").KERNELS]
    return [f"{name}.{each}" for each in importlib.import_module(f"{__package__}.{name}").CASES]


def is_judged_rightly(name):
    started, process = (
        time.perf_counter(),
        FORKS.Process(name=name, target=judge, args=(name, arguments.device, arguments.seed)),
    )
    process.start()
    process.join(arguments.timeout)
    outcome = {0: "right", None: "TIMED OUT"}.get(process.exitcode, "WRONG")
    process.kill()
    print(f"== {name}: {outcome} after {time.perf_counter() - started:.0f} s\n", end="", flush=True)
    return outcome == "right"


if __name__ == "__main__":
    modules = [each.name for each in pkgutil.iter_modules([str(Path(__file__).parent)]) if each.name[0] != "_"]
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=[*modules, "library_styles"])
    parser.add_argument("-n", type=int, default=os.cpu_count())
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=300)
    arguments = parser.parse_args()
    with ThreadPoolExecutor(arguments.n) as pool:
        right = list(pool.map(is_judged_rightly, [each for name in arguments.names for each in cases_in(name)]))
    print(f"{sum(right)} of {len(right)} verdicts are as expected.")
    sys.exit(not all(right))
