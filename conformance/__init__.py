"""A conformance suite for mixed precision in PyTorch.

The names below are the whole Python API: what a case module needs to define an op, and `audit`. Sub-packages are
private.
"""

from conformance.api.audit import audit
from conformance.spec.dtype_rule import DtypeRule
from conformance.spec.op import Op, Operand, Profile
from conformance.spec.protocols import Run, Store, Trial
from conformance.version import VERSION

__version__ = VERSION
__all__ = ["DtypeRule", "Op", "Operand", "Profile", "Run", "Store", "Trial", "audit"]
