"""What an assertion costs at a real size, beside a plain test: python -m benchmarks.oracle_cost [--device cuda]

A plain test runs the kernel and an fp64 reference, forward and backward, and calls assert_close. Each figure comes from
a process of its own, so that its peak memory can be read.
"""

import argparse
import json
import resource
import subprocess
import sys
import time

import torch
import torch.nn.functional as F
from tabulate import tabulate

from conformance import assert_conforms
from tests.plain_kernels import rounding_once

ROWS, WIDTH = 2048, 4096
OPS = {
    "SwiGLU": (lambda gate, up: F.silu(gate) * up, lambda rows: [(rows, WIDTH)] * 2),
    "RMSNorm": (lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6), lambda rows: [(rows, WIDTH), (WIDTH,)]),
    "softmax": (lambda x: x.softmax(-1), lambda rows: [(rows, WIDTH)]),
}


def plain_test(kernel, reference, args):
    wide = [each.detach().double().requires_grad_() for each in args]
    got, expected = kernel(*args), reference(*wide)
    upstream = torch.randn_like(got)
    gradients = torch.autograd.grad(got, args, upstream), torch.autograd.grad(expected, wide, upstream.double())
    for one, other in zip((got, *gradients[0]), (expected, *gradients[1]), strict=True):
        torch.testing.assert_close(one, other.to(one.dtype))


def assertion(kernel, reference, args):
    assert_conforms(kernel, reference, args, stress=False)


TESTS = {each.__name__: each for each in (plain_test, assertion)}


def measure(test, op, rows, device):
    """The shortest time, and the most memory beyond what the process held after a small example."""
    reference, shapes = OPS[op]

    def seconds(rows):
        args = tuple(
            torch.randn(each, dtype=torch.bfloat16, device=device, requires_grad=True) for each in shapes(rows)
        )
        started = time.perf_counter()
        TESTS[test](rounding_once(reference), reference, args)
        return time.perf_counter() - started

    def peak():
        on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return on_host if device == "cpu" else torch.get_device_module(device).max_memory_allocated()

    seconds(2)
    before = peak()
    return min(seconds(rows) for _ in range(3)), peak() - before


def bytes_to_host(stress):
    """As a share of the results', for a SwiGLU on the stand-in device."""
    from tests.stand_in import DEVICE, State

    def kernel(*args):
        made.append((result := rounding_once(OPS["SwiGLU"][0])(*args)).nbytes)
        return result

    made, args = (
        [],
        torch.randn(2, *((16, 64) if stress else (ROWS, WIDTH))).bfloat16().to(DEVICE).requires_grad_().unbind(),
    )
    assert_conforms(kernel, OPS["SwiGLU"][0], args, stress=stress)
    return State.to_host / sum(made)


def apart(function, *args):
    code = f"import json; from benchmarks.oracle_cost import *; print(json.dumps({function.__name__}(*{args!r})))"
    return json.loads(subprocess.check_output([sys.executable, "-c", code]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device, rows = parser.parse_args().device, []
    for op in OPS:
        (plain_time, plain_memory), (own_time, own_memory) = (apart(measure, each, op, ROWS, device) for each in TESTS)
        longer, _ = apart(measure, "assertion", op, 10 * ROWS, device)
        ratios = own_time / plain_time, own_memory / plain_memory, longer / own_time
        rows.append([op, f"{plain_time:.2f} s", *(f"{each:.1f}×" for each in ratios)])
    headers = [f"{ROWS}×{WIDTH}", "Plain test", "Time (3×)", "Memory (2×)", "Ten times the rows (11×)"]
    print(f"{torch.get_num_threads()} threads\n{tabulate(rows, headers, 'github')}")
    for stress, what in ((False, f"{ROWS}×{WIDTH} without stress"), (True, "16×64 with stress")):
        print(f"Bytes to the host, {what}: {apart(bytes_to_host, stress):.4%} of the outputs' (1%)")


if __name__ == "__main__":
    main()
