"""Correct kernels in the styles of real kernel libraries, ported to plain PyTorch, for counting false alarms.

The kernels are model-written and model-labelled.
"""

import contextlib
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from conformance import verify


@dataclass
class Sound:
    """A kernel, its reference and an everyday example.

    `args` is a tuple, or a function whose integer keyword defaults are sizes and which returns the tuple.
    `options` may hold `in_place`, the names of the arguments that the kernel updates on purpose.
    """

    kernel: Callable
    reference: Callable
    args: tuple | Callable[..., tuple]
    kwargs: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)


KERNELS: dict[str, Callable[[], Sound]] = {}


def sound(build: Callable[[], Sound]) -> Callable[[], Sound]:
    """Register a parameterless function that returns a `Sound`, under the function's name."""
    if build.__name__ in KERNELS:
        raise ValueError(f"two kernels are named {build.__name__}")
    KERNELS[build.__name__] = build
    return build


def verdict_on(name, seed=0, device="cpu", **options):
    torch.manual_seed(seed)
    with contextlib.nullcontext() if device == "cpu" else torch.device(device):
        each = KERNELS[name]()
        return verify(each.kernel, each.reference, each.args, each.kwargs, seed=seed, **each.options, **options)


for _module in pkgutil.iter_modules(__path__):
    if _module.name != "__main__":
        importlib.import_module(f"{__name__}.{_module.name}")
