"""A conformance suite for mixed precision in PyTorch.

The names below are the whole Python API: `assert_conforms`, `verify` and `Judge` for kernels, `audit` for a model, and
what an op file needs. Sub-packages are private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from conformance.api.audit import audit
from conformance.spec.dtype_rule import DtypeRule
from conformance.spec.op import Op, Operand, Profile
from conformance.spec.protocols import Run, Store, Trial
from conformance.version import VERSION

if TYPE_CHECKING:
    from conformance.api.judge import Judge
    from conformance.api.verify import assert_conforms, verify

__version__ = VERSION
__all__ = [
    "DtypeRule",
    "Judge",
    "Op",
    "Operand",
    "Profile",
    "Run",
    "Store",
    "Trial",
    "assert_conforms",
    "audit",
    "verify",
]


def __getattr__(name: str) -> Any:
    """These import torch, which the commands that only read results must not."""
    if name in ("Judge", "assert_conforms", "verify"):
        return getattr(importlib.import_module("conformance.api.verify"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
