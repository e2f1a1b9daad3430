"""Kernels that need a GPU: some written in Triton and CUDA C++, and some from real libraries.

Each module has a dictionary `CASES`, from a name to a function that takes the device and returns a `Case`.
Those written here are model-written and model-labelled.
"""

import importlib
import sys
from dataclasses import dataclass

import torch

from conformance import verify
from tests.library_styles import Sound, verdict_on


@dataclass
class Case(Sound):
    fault: str = ""  # what is wrong with the kernel, if anything is known to be


def randn(device, *shape, dtype=torch.bfloat16, grad=True):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=grad)


def judge(name, device, seed):
    """Prints the verdict, and exits with 0 if that is the expected one."""
    module, _, case = name.partition(".")
    if module == "library_styles":
        verdict, fault = verdict_on(case, seed, device), ""
    else:
        torch.manual_seed(seed)
        each = importlib.import_module(f"{__name__}.{module}").CASES[case](device)
        verdict = verify(each.kernel, each.reference, each.args, each.kwargs, seed=seed, **each.options)
        fault = each.fault
    print(f"-- {name}: {fault or 'no fault is known'}\n{verdict}\n", end="", flush=True)
    sys.exit(not (verdict.failures if fault else verdict.ok))
