"""What a supervisor and its workers say to each other. Nothing here needs torch to unpickle."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from conformance.matrix.cell import Cell, Kernel, Source
from conformance.results.model import CheckResult, Footprint, Phase, ProfileResult

Value = TypeVar("Value")


@dataclass(frozen=True)
class Seat:
    """A worker's place in its group."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    ranks_per_machine: int = 1  # at the most
    machines: int = 1


@dataclass(frozen=True)
class StoreAddress:
    host: str
    port: int
    prefix: str
    loopback: bool


@dataclass(frozen=True)
class Start:
    seat: Seat
    device: str
    rendezvous: str | StoreAddress | None  # a file that the ranks share, or torchrun's store; None for a lone process
    output: str  # where its stdout and stderr go
    stacks: str  # where its stack goes on a fatal signal or on request
    signboard: str | None  # where it shows its stage; without one, it sends each


@dataclass(frozen=True)
class Ask:
    """Call one of the functions that a worker offers."""

    question: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class JudgeCell:
    cell: Cell
    op: Source
    kernel: Kernel
    seed: int
    cache: str
    engines: tuple[str, ...] = ()
    remedy: str | None = None  # a workaround's code; the job then stops at its first failure
    first_profile: str | None = None  # the one to start with


@dataclass(frozen=True)
class Heat:
    """One timing of one cell."""

    job: JudgeCell
    size: str
    phase: Phase
    threads: int


@dataclass(frozen=True)
class WarmUp:
    heat: Heat
    slowdown: float | None  # against the control at a smaller size, if this size may be left out as too slow


@dataclass(frozen=True)
class Ready:
    sizes: dict[str, int]
    control: str
    round_seconds: float
    memory: Footprint
    control_memory: Footprint


@dataclass(frozen=True)
class Round:
    """Time what was warmed up last."""

    number: int


@dataclass(frozen=True)
class GaveUp:
    """Something raised while it was being timed."""

    message: str
    detail: str
    kernels_fault: bool


@dataclass(frozen=True)
class Stage:
    profile: str | None
    activity: str | None  # what the kernel is doing; None while the suite is at work
    recipe: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Gather:
    payload: bytes
    trouble: str | None  # what has just gone wrong on this rank


@dataclass(frozen=True)
class ProfileReport:
    profile: str
    rank: int
    result: ProfileResult
    checks: dict[str, CheckResult]
    skipped: list[str]
    notes: list[str]
    raised: bool  # in any run
    refused: bool  # the first run's forward pass raised, seemingly over its dtypes
    uses_b: bool


@dataclass(frozen=True)
class Done:
    answer: Any = None
    files: Mapping[str, str] | None = None  # all that it has loaded, with signatures
    bloated: bool = False


@dataclass(frozen=True)
class SuiteFault:
    message: str
    detail: str
    bad_input: bool


@dataclass(frozen=True)
class DeviceLost:
    """The kernel has left its device unusable to this process."""

    message: str
    detail: str


class Link(Protocol):
    """A rank's line to its supervisor."""

    world_size: int

    def enter(self, profile: str | None, activity: str | None, recipe: Mapping[str, Any] | None = None) -> None: ...

    def gather(self, value: Value, trouble: str | None) -> list[Value]: ...


class LocalLink:
    """The line of a lone rank that nobody supervises."""

    world_size = 1

    def enter(self, profile: str | None, activity: str | None, recipe: Mapping[str, Any] | None = None) -> None:
        """There is nobody to tell."""

    def gather(self, value: Value, trouble: str | None) -> list[Value]:
        return [value]
