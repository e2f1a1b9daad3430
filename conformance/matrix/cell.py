"""One cell of the matrix, and the op and kernel that it points at."""

from dataclasses import dataclass, replace

from conformance.matrix.schema import Absence, Supports


@dataclass(frozen=True)
class Source:
    """Where code lives: `path.py`, `package.module`, or either with `:name`, seen from `folder`."""

    target: str
    folder: str
    place: str  # where the user named it, for error messages

    @property
    def module(self) -> str:
        return self.target.rpartition(":")[0] or self.target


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

    def on(self, device: str) -> "Kernel":
        """With the profiles that it skips on this device among those that it skips."""
        skipped = [*self.supports.skip_profiles, *self.supports.skip_profiles_on.get(device, ())]
        return replace(self, supports=self.supports.model_copy(update={"skip_profiles": skipped}))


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


@dataclass(frozen=True)
class Cell:
    op: str
    kernel: str
    dtype: str
    autocast: str
    device: str
    world_size: int

    @property
    def id(self) -> str:
        return f"{self.op}-{self.kernel}-{self.dtype}-{self.autocast}-{self.device}-{self.world_size}"

    @property
    def mixed(self) -> bool:
        return "+" in self.dtype
