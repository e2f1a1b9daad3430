"""What a benchmark asks of its workers, and what `rounds` answers."""

from dataclasses import dataclass

from conformance.results.model import Footprint, Phase
from conformance.running.jobs import CellJob


@dataclass(frozen=True)
class TimingJob:
    """One timing of one cell."""

    job: CellJob
    size: str
    phase: Phase
    threads: int


@dataclass(frozen=True)
class Ready:
    sizes: dict[str, int]
    control: str
    round_seconds: float
    memory: Footprint
    control_memory: Footprint
