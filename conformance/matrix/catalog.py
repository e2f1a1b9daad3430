"""The built-in kernels: stock PyTorch, and the wrappers of other libraries."""

import functools

from conformance import cases
from conformance.matrix.document import Document
from conformance.matrix.schema import KernelEntry
from conformance.spec.cell import STOCK, Source


class CatalogEntry(KernelEntry):
    slow: bool = False  # runs only when it is named


@functools.cache
def catalog() -> list[CatalogEntry]:
    return Document.read(cases.FOLDER / "kernels/catalog.yaml").validate(list[CatalogEntry], empty=[])


def built_in_names(*, slow_too: bool = True) -> list[str]:
    return list(dict.fromkeys(entry.name for entry in catalog() if slow_too or not entry.slow))


def completed_entry(entry: KernelEntry, op: Source) -> KernelEntry | None:
    """A built-in kernel's entry for `op`, if it has one, with whatever the matrix sets on top of it."""
    if entry.target is not None:
        return entry
    for listed in catalog():
        if (listed.name, f"{cases.__name__}.{listed.op}") == (entry.name, op.target):
            limits = {name: getattr(entry.supports, name) for name in entry.supports.model_fields_set}
            own = {name: getattr(entry, name) for name in entry.model_fields_set - {"op", "target"}}
            merged = {"env": listed.env | entry.env, "supports": listed.supports.model_copy(update=limits)}
            return listed.model_copy(update=own | merged)
    return entry if entry.name == STOCK else None
