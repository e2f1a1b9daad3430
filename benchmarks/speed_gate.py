"""How often the gate catches a 1.3× slowdown, and how often it fires on unchanged code.

python -m benchmarks.speed_gate [--trials N] [--busy] [--keep DIR] [OPTIONS OF conformance bench]
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFORMANCE = [sys.executable, "-m", "conformance"]
ONE_CELL = ["--dtype", "bf16", "--autocast", "off", "--device", "cpu", "--world-size", "1"]
# Both versions run the same code. The slow one then idles for a share of the time that it took.
KERNEL = """
import os, time
import torch

EXTRA = float(os.environ["SLOWDOWN"]) - 1


def linger(since):
    until = (now := time.perf_counter()) + EXTRA * (now - since)
    while time.perf_counter() < until:
        pass


def norm(x, shape, weight=None, bias=None, eps=1e-5):
    started, backward = time.perf_counter(), []
    wide = [None if t is None else t.float() for t in (x, weight, bias)]
    y = torch.nn.functional.layer_norm(wide[0], shape, *wide[1:], eps).to(x.dtype)
    if x.requires_grad and y.requires_grad:
        y.register_hook(lambda _: backward.append(time.perf_counter()))
        x.register_hook(lambda _: linger(backward[-1]))
    linger(started)
    return y
"""


def neighbour(seed):
    """Takes a core and the memory bus in bursts, as another job on a shared machine would."""
    chance, block = random.Random(seed), bytearray(2**26)
    while True:
        until = time.monotonic() + chance.uniform(0, 1)
        while time.monotonic() < until:
            bytes(block)
        time.sleep(chance.uniform(0, 1))


@contextlib.contextmanager
def neighbours(count):
    processes = [multiprocessing.Process(target=neighbour, args=[seed], daemon=True) for seed in range(count)]
    for process in processes:
        process.start()
    yield
    for process in processes:
        process.terminate()


def bench(folder, name, slowdown, options):
    command = [*CONFORMANCE, "bench", "layer_norm", f"{folder}/kernel.py:norm", *options, "--out", folder / name]
    subprocess.run(command, env={**os.environ, "SLOWDOWN": str(slowdown)}, capture_output=True, check=True)
    return folder / name


def fires(base, new):
    gate = subprocess.run([*CONFORMANCE, "gate", base, new], capture_output=True, text=True, check=False)
    assert (gate.returncode == 1) == ("Slower" in gate.stdout), gate.stdout + gate.stderr
    return gate.returncode == 1


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--busy", action="store_true", help="with a noisy neighbour on every core")
    parser.add_argument("--keep", metavar="DIR", type=Path, help="a new folder to leave the runs in")
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch, neighbours(len(os.sched_getaffinity(0)) * arguments.busy):
        (folder := arguments.keep.absolute() if arguments.keep else Path(scratch, "runs")).mkdir()
        (folder / "kernel.py").write_text(KERNEL)
        caught = false_alarms = 0
        base = bench(folder, "same-0", 1, options or ONE_CELL)
        for trial in range(1, arguments.trials + 1):
            caught += fires(base, bench(folder, f"slow-{trial}", 1.3, options or ONE_CELL))
            again = bench(folder, f"same-{trial}", 1, options or ONE_CELL)
            false_alarms += fires(base, again)
            base = again
            print(f"{trial} trials: {caught} slowdowns caught, {false_alarms} false alarms", flush=True)


if __name__ == "__main__":
    main()
