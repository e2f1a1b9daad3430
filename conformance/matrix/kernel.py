"""The kernels and ops that a matrix points at."""

from dataclasses import dataclass

from conformance.matrix.schema import Absence, Supports
from conformance.results.model import OpNotes
from conformance.spec.cell import Source
from conformance.spec.profiles import Limits


@dataclass(frozen=True)
class Kernel:
    name: str
    op: str
    source: Source | None  # None for stock PyTorch, which the op itself points at
    requires: tuple[str, ...]
    env: tuple[tuple[str, str], ...]
    supports: Supports
    supports_place: str
    install: str | None = None  # the command that installs what it requires
    not_run: tuple[Absence, ...] = ()
    built_in: bool = False
    on_request: bool = False  # runs only when --kernel names it
    products: str | None = None
    is_a_candidate: bool = False  # one of many, so that it fails alone if it does not load

    @property
    def tenant(self) -> tuple[str, str] | None:
        """Kernels from different modules never share a process, since importing one may patch torch."""
        if self.is_a_candidate and self.source:
            return self.source.folder, self.source.target
        is_only_torch = self.built_in and not self.requires
        return None if is_only_torch or not self.source else (self.source.folder, self.source.module)

    def limits_on(self, device: str) -> Limits:
        supports = self.supports
        skipped = [*supports.skip_profiles, *supports.skip_profiles_on.get(device, ())]
        return Limits(
            supports.options, supports.sizes, skipped, supports.skip_checks, supports.backward, supports.promises
        )


@dataclass(frozen=True)
class OpSummary:
    """What planning needs to know of an op, without importing it."""

    mixed: bool
    has_stock: bool
    profiles: tuple[str, ...]
    checks: tuple[str, ...]
    sizes: tuple[str, ...]
    options: tuple[str, ...]
    bench_sizes: tuple[str, ...]
    notes: OpNotes
    sharded: bool = False
    dropped: tuple[str, ...] = ()  # the profiles that cannot be derived, which a file may name all the same
