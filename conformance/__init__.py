"""A conformance suite for mixed precision in PyTorch.

The names below are the whole Python API: what a case module needs to define an op, and `audit`. Sub-packages are
private.
"""

from conformance.api.audit import audit
from conformance.api.dtype_rule import DtypeRule
from conformance.api.op import Op, Operand, Profile
from conformance.api.protocols import Run, Store, Trial

__version__ = "0.2.0"
__all__ = ["DtypeRule", "Op", "Operand", "Profile", "Run", "Store", "Trial", "audit"]
