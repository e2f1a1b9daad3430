"""Labels for the zoo's kernels. The kernels and their labels are model-written."""

import importlib
import pkgutil
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Specimen:
    op: str
    module: str
    name: str
    check: str | None = None  # the check meant to catch it; None for a sound kernel
    dtype: str = "fp32"
    autocast: str = "off"
    world_size: int = 1
    products: str | None = None

    @property
    def target(self):
        return f"{self.module}:{self.name}"

    @property
    def cell(self):
        return {
            "dtype": self.dtype,
            "autocast": self.autocast,
            "world_size": self.world_size,
            "products": self.products,
        }

    @property
    def id(self):
        return f"{self.op}-{self.name}"


_SPECIMENS = []


def sound(op, products=None):
    """A kernel that must pass every cell."""
    return _label(op, products=products)


def faulty(op, check, **cell):
    """A kernel that must fail `check` in the cell given by dtype, autocast, world_size and products."""
    return _label(op, check=check, **cell)


def _label(op, **fields):
    def register(kernel):
        _SPECIMENS.append(Specimen(op, kernel.__module__, kernel.__name__, **fields))
        return kernel

    return register


def specimens():
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")
    return sorted(_SPECIMENS, key=lambda specimen: specimen.id)
