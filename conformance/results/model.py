"""The contents of results.json. docs/results.md describes each field."""

import math
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.json_schema import SkipJsonSchema

FORMAT = 1
Status = Literal["pass", "fail", "crash", "timeout", "unsupported", "not_run", "error"]
Phase = Literal["forward", "forward+backward", "step"]
TOO_SLOW = "a call would take"  # how the reason begins when a size is left out to save time
FAILING = ("fail", "crash", "timeout")

# How many times the floor an error may be, over a whole tensor and in its worst row.
WHOLE_LIMIT = 4.0
PART_LIMIT = 8.0


def budget_used(whole: float, part: float) -> float:
    return max(whole / WHOLE_LIMIT, part / PART_LIMIT)


def phases_at(world_size: int) -> list[Phase]:
    return ["step"] if world_size > 1 else ["forward", "forward+backward"]


def times(ratio: float) -> str:
    if ratio < 10:
        return f"{ratio:.1f}×"
    return f"{ratio:,.0f}×" if ratio < 1e6 else f"{ratio:.0e}×"


class Record(BaseModel):
    # Later releases may add fields without changing the format.
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)


class NotFinite(Record):
    elements: int
    rest: NonNegativeFloat  # `whole`, over the other elements


class Measurement(Record):
    """One tensor's error. A figure is null where the error is not finite."""

    profile: str
    tensor: str
    rank: int
    whole: NonNegativeFloat | None
    part: NonNegativeFloat | None
    relative: float | None
    max_abs: float | None
    elements: int | None = None
    not_finite: NotFinite | None = None

    @property
    def budget_used(self) -> float:
        return math.inf if self.whole is None or self.part is None else budget_used(self.whole, self.part)


class Failure(Record):
    message: str
    profile: str | None = None
    tensor: str | None = None
    rank: int | None = None
    likely: str | None = None
    detail: str | None = None
    fatal: bool = False
    known: str | None = None
    # What a repro script must do and look at. It lasts only as long as the run.
    recipe: SkipJsonSchema[dict[str, Any]] = Field(default_factory=dict, exclude=True)


class CheckResult(Record):
    status: Literal["pass", "fail"]
    failures: list[Failure] = []
    measurements: list[Measurement] = []


class ObservedDtypes(Record):
    """Tensor name to dtype, in one profile."""

    inputs: dict[str, str] = {}
    outputs: dict[str, str] = {}
    gradients: dict[str, str] = {}
    stock_outputs: dict[str, str] = {}


class ProfileResult(Record):
    sizes: dict[str, int]
    dtypes: ObservedDtypes


class KnownAs(Record):
    reason: str
    link: str | None = None


class Workaround(Record):
    name: str
    description: str
    code: str


class Footprint(Record):
    """A figure is null where the device does not tell, or the phase has none."""

    peak_bytes: NonNegativeInt | None
    saved_bytes: NonNegativeInt | None


class Timing(Record):
    """Seconds are those of one call."""

    size: str
    phase: str
    sizes: dict[str, int]
    threads: PositiveInt
    median: PositiveFloat
    iqr: NonNegativeFloat
    speedup: PositiveFloat
    control: str
    seconds: list[PositiveFloat] = Field(min_length=2)  # by round
    control_seconds: list[PositiveFloat] = Field(min_length=2)
    memory: Footprint
    control_memory: Footprint


class CellResult(Record):
    id: str
    op: str
    kernel: str
    dtype: str
    autocast: str
    device: str
    world_size: int
    status: Status
    reason: str | None = None
    checks: dict[str, CheckResult] = {}
    profiles: dict[str, ProfileResult] = {}
    skipped: list[str] = []
    notes: list[str] = []
    seconds: float = 0.0
    advice_seconds: float = 0.0
    known: list[KnownAs] | None = None
    workaround: Workaround | None = None
    repro: str | None = None
    timings: list[Timing] = []
    untimed: dict[str, str] = {}  # why a size and phase has no timing
    # The files that the verdict rests on, with their signatures. Their paths are not for publishing.
    sources: SkipJsonSchema[dict[str, str]] = Field(default_factory=dict, exclude=True)

    @property
    def failing(self) -> bool:
        return self.status in FAILING

    @property
    def unexpected(self) -> bool:
        return self.failing and not self.known

    @property
    def ran(self) -> bool:
        return self.failing or self.status == "pass"

    def budget_used(self, check: str, failure: Failure) -> float:
        """The share of its budget that the failing tensor used; infinite for a failure that has no figure."""
        place = (failure.profile, failure.tensor, failure.rank)
        measured = self.checks[check].measurements
        return next((m.budget_used for m in measured if (m.profile, m.tensor, m.rank) == place), math.inf)

    def failures(self) -> Iterator[tuple[str, Failure]]:
        return ((name, failure) for name, check in self.checks.items() for failure in check.failures)


class Environment(Record):
    python: str
    platform: str
    packages: dict[str, str]
    cpu: str
    cpu_capability: str
    native_fp16: bool
    native_bf16: bool
    gpu: str | None = None
    tf32: bool = False
    threads: int


class Shard(Record):
    index: PositiveInt
    count: PositiveInt
    matrix: str  # a digest that all shards of one run share


class TrainingResult(Record):
    """Losses are on held-out data, and null where they are not finite."""

    model: str
    recipe: str
    description: str
    device: str
    world_size: PositiveInt
    accumulation: PositiveInt
    steps: PositiveInt
    seed: int
    status: Literal["pass", "fail", "error"]
    reason: str | None = None
    planted: bool
    known: str | None
    final_loss: float | None
    fp32_losses: list[float] = Field(min_length=2)  # by seed
    limit: float
    curve: list[tuple[int, float | None]] = []
    lost_updates: float = 0.0
    skipped_steps: int = 0
    notes: list[str] = []

    @property
    def unexpected(self) -> bool:
        return self.status != ("fail" if self.planted else "pass") and not self.known


class Results(Record):
    format: int
    suite_version: str
    seed: int
    complete: bool
    shard: Shard | None = None
    environment: Environment
    scripts: dict[str, str] = {}  # repro scripts by path, in a file that travels without its folder
    training: list[TrainingResult] = []
    cells: list[CellResult]
