"""Counts the false alarms on these kernels: python -m tests.library_styles [--seeds N] [NAME...]"""

import argparse
import sys
import time

from . import KERNELS, verdict_on

parser = argparse.ArgumentParser()
parser.add_argument("names", nargs="*", default=list(KERNELS))
parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
arguments = parser.parse_args()
accused = set()
for name in arguments.names:
    for seed in arguments.seeds:
        started, verdict = time.perf_counter(), verdict_on(name, seed)
        print(
            name,
            f"seed {seed}",
            f"{time.perf_counter() - started:.1f} s",
            "passes" if verdict.ok else verdict,
            flush=True,
        )
        accused |= set() if verdict.ok else {name}
print(f"Of {len(arguments.names)} sound kernels, {len(accused)} did not pass on every seed.")
sys.exit(bool(accused))
