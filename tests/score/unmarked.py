"""The built-in ops with their `store` marks ignored, so that the fused floor judges them."""

import importlib
from dataclasses import replace

from conformance.oracle.marks import Exact
from conformance.oracle.reference import call_reference


def without_marks(name):
    op = importlib.import_module(f"conformance.cases.{name}").OP
    return replace(op, reference=lambda p, /, **tensors: call_reference(op, p, Exact(), tensors), floor="fused")


def op_file(name, folder):
    path = folder / f"{name}.py"
    path.write_text(f"from {__name__} import without_marks\n\nOP = without_marks({name!r})\n")
    return str(path)
