"""Kernels that need a GPU: some written in Triton and CUDA C++, and some from real libraries.

Each module has a dictionary `CASES`, from a name to a function that takes the device and returns a `Case`.
Those written here are model-written and model-labelled.
"""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import torch


@dataclass
class Case:
    """`options` go to `verify`. `fault` says what is wrong with the kernel, and is empty if nothing is known to be."""

    kernel: Callable
    reference: Callable
    args: tuple | Callable[..., tuple]
    kwargs: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    fault: str = ""


def judge(name, device, seed):
    """Prints the verdict, and exits with 0 if that is the expected one."""
    from conformance import verify
    from tests.library_styles import verdict_on

    module, _, case = name.partition(".")
    if module == "library_styles":
        verdict, fault = verdict_on(case, seed, device), ""
    else:
        torch.manual_seed(seed)
        each = importlib.import_module(f"{__name__}.{module}").CASES[case](device)
        verdict, fault = (
            verify(each.kernel, each.reference, each.args, each.kwargs, seed=seed, **each.options),
            each.fault,
        )
    print(f"-- {name}: {fault or 'no fault is known'}\n{verdict}\n", end="", flush=True)
    sys.exit(not (verdict.failures if fault else verdict.ok))
