"""The time of one assertion, and the memory of a real shape: python -m benchmarks.assertion_cost"""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
from tabulate import tabulate

from .suite_speed import CONFORMANCE, ROOT, seconds

FIRST_CALL = """
import time
import torch
from conformance import assert_conforms
from tests.plain_kernels import randn, rounding_once, swiglu

args, started = randn(2, 16, 64).unbind(), time.perf_counter()
assert_conforms(rounding_once(swiglu), swiglu, args, dtype="bf16", stress={}, skip={})
print(time.perf_counter() - started)
"""
CHECK = ["check", "docs/examples/swiglu.py", "docs/examples/kernels.py:swiglu", "--device=cpu", "--world-size=1"]


def first_call(stress, *skip):
    command = [sys.executable, "-c", FIRST_CALL.format(stress, skip)]
    return median(float(subprocess.check_output(command, cwd=ROOT)) for _ in range(5))


def peak_memory(rows):
    """The most that any one process of the run has held. Linux only."""
    peak = 0
    with tempfile.TemporaryDirectory() as out:
        size = ["--dtype=fp16", "--autocast=off", f"--size=rows={rows},width=14336", "--out", out]
        process = psutil.Popen([*CONFORMANCE, *CHECK, *size], cwd=ROOT, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            time.sleep(0.05)
            with contextlib.suppress(psutil.Error, OSError, TypeError):
                for each in process.children(recursive=True):
                    peak = max(peak, int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{each.pid}/status").read_text())[1]))
    if process.returncode:
        sys.exit(f"conformance check exited with status {process.returncode}")
    return f"{peak * 1024 / 1e9:.2f} GB"


if __name__ == "__main__":
    unit = seconds(sys.executable, "-c", "import torch")
    rows = [
        ("T", "", f"{unit:.2f} s"),
        ("A 16×64 SwiGLU in bf16, with stress", "1 T", f"{first_call(True) / unit:.2f} T"),
        ("The same without the search", "0.2 T", f"{first_call(True, 'search') / unit:.2f} T"),
        ("The same without stress", "0.1 T", f"{first_call(False) / unit:.3f} T"),
        *((f"Peak memory at {rows}×14336", "1.5 GB" * (rows == 512), peak_memory(rows)) for rows in (512, 1024, 2048)),
    ]
    print(tabulate(rows, ["Measure", "Target", "Measured"], "github", disable_numparse=True))
