"""The contents of results.json. The fields' comments go into the docs."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from pydantic.json_schema import SkipJsonSchema

from conformance.results.failure import Failure, Raised, Skip, Untimed, Untried, gist
from conformance.results.failure import Workaround as Workaround
from conformance.results.record import Record, count
from conformance.spec.budget import budget_used
from conformance.spec.cell import SWEPT, Cell
from conformance.spec.dtype_rule import Policy
from conformance.spec.severity import Severity, rank, worst

FORMAT = 1
Status = Literal["pass", "fail", "crash", "timeout", "unsupported", "not_run", "error"]
Phase = Literal["forward", "forward+backward", "step"]
Trait = Literal["repeatable", "batch_invariant", "only_stock"]
# What each says when it is false, and when it is true.
TRAIT_WORDS: dict[Trait, tuple[str, str]] = {
    "repeatable": ("not bitwise repeatable", "bitwise repeatable"),
    "batch_invariant": ("not batch-invariant", "batch-invariant"),
    "only_stock": ("does work of its own", "only calls the stock op"),
}
FAILING = ("fail", "crash", "timeout")


def phases_at(world_size: int) -> list[Phase]:
    return ["step"] if world_size > 1 else ["forward", "forward+backward"]


class NotFinite(Record):
    elements: int
    rest: NonNegativeFloat  # `whole`, over the other elements


class Measurement(Record):
    """One tensor's error on one profile, on its worst rank. A figure is null where the error is not finite."""

    profile: str
    tensor: str
    rank: int
    whole: NonNegativeFloat | None  # the error of the whole tensor, as a multiple of the floor
    part: NonNegativeFloat | None  # that of its worst part
    relative: float | None  # the plain relative error
    max_abs: float | None  # the largest absolute error
    elements: int | None = None
    not_finite: NotFinite | None = None  # if some elements are wrongly NaN or inf

    @property
    def budget_used(self) -> float:
        return math.inf if self.whole is None or self.part is None else budget_used(self.whole, self.part)


class CheckResult(Record):
    status: Literal["pass", "fail"]
    failures: list[Failure] = []
    measurements: list[Measurement] = []  # a check that runs the kernel again records only those that fail


class ObservedDtypes(Record):
    """Tensor name to dtype, in one profile."""

    inputs: dict[str, str] = {}
    outputs: dict[str, str] = {}
    gradients: dict[str, str] = {}  # before autograd's cast
    stock_outputs: dict[str, str] = {}  # stock PyTorch's, on the first profile of a user's kernel


class ProfileResult(Record):
    sizes: dict[str, int]
    dtypes: ObservedDtypes
    given_up: dict[str, str] = {}  # the sizes and options that it asks for, and that `supports` replaced


class Searched(Record):
    inputs: NonNegativeInt
    pairs: NonNegativeInt  # of levels, that met in one of them
    possible_pairs: NonNegativeInt
    taken: list[str] = []  # the sizes, options and layouts that ran
    refused: list[str] = []  # and those on which the kernel raised


class KnownAs(Record):
    reason: str
    link: str | None = None
    documented: bool = False  # its makers call it expected


class Footprint(Record):
    """A figure is null where the device does not tell, or the phase has none."""

    # The most that the call's tensors hold at once, beyond its inputs and parameters. Memory that a library takes
    # behind torch's allocator is not seen, and XLA has no figure.
    peak_bytes: NonNegativeInt | None
    saved_bytes: NonNegativeInt | None  # what autograd keeps by `save_for_backward`, less the parameters


class Timing(Record):
    """One size and phase of a benchmark. Seconds are those of one call."""

    size: str
    phase: str
    sizes: dict[str, int]
    threads: PositiveInt
    median: PositiveFloat
    iqr: NonNegativeFloat  # the interquartile range
    speedup: PositiveFloat  # the control's time over the kernel's, as the median of the rounds
    control: str  # `stock` or `reference`
    seconds: list[PositiveFloat] = Field(min_length=2)  # by round
    control_seconds: list[PositiveFloat] = Field(min_length=2)
    memory: Footprint
    control_memory: Footprint


class Verdict(Record):
    """What came of checking one kernel in one precision."""

    status: Status
    severity: Severity | None = None  # of its worst failure
    reason: str | None = None  # why it did not run to its end
    ruled_out: str | None = None  # the axis on which `supports` rules it out
    refusal: Raised | None = None  # the exception that makes it `unsupported`
    checks: dict[str, CheckResult] = {}  # one that did not apply is absent
    profiles: dict[str, ProfileResult] = {}
    skips: list[Skip] = []  # what was left out
    searched: Searched | None = None  # null if there was no search
    untried: list[Untried] = []
    notes: list[str] = []  # how it ran, in sentences
    fallbacks: list[str] = []  # the operators that a device left to the CPU
    forward_only: bool = False  # no gradient was expected
    policy: Policy | None = None  # in the sweep: what autocast does with it; null if the samples differ
    observed: dict[Trait, bool] = {}  # those that were observed
    resolution: NonNegativeFloat | None = None  # of a pass: the least relative error that would fail; 0 for integers
    # What may explain a failure other than its arithmetic, under `state`, `writes`, `domain` and `example`. In the
    # sweep, `autocast` says how the samples differ.
    leads: dict[str, str] = {}
    workaround: Workaround | None = None  # under which the whole cell passes
    accepted_options: dict[str, list[Any]] = {}  # the `supports.options` that would spare it its failures

    @property
    def observations(self) -> list[str]:
        return [words[self.observed[trait]] for trait, words in TRAIT_WORDS.items() if trait in self.observed]

    @property
    def failing(self) -> bool:
        return self.status in FAILING

    @property
    def ran(self) -> bool:
        return self.failing or self.status == "pass"

    def add_failure(self, name: str, failure: Failure) -> None:
        check = self.checks.setdefault(name, CheckResult(status="fail"))
        check.status = "fail"
        check.failures.append(failure)

    def end(self, status: Status, failure: Failure) -> None:
        """A failure that stopped it, such as a crash."""
        self.status, self.reason, failure.fatal = status, failure.message, True
        self.add_failure("runs", failure)

    def grade(self, by_profile: Mapping[str, Severity], otherwise: Severity | None = None) -> None:
        """Give each failure the severity of its profile, unless its check has made the input less ordinary."""
        for failure in (each for _, each in self.failures() if each.input is None):
            of_profile = by_profile.get(failure.profile, otherwise) if failure.profile else "everyday"
            failure.severity = (
                "extreme" if failure.kind in ("swallowed", "flipped") else max(of_profile, failure.severity, key=rank)
            )
        self.severity = worst(failure.severity for _, failure in self.failures())

    def measurement(self, check: str, failure: Failure) -> Measurement | None:
        place = (failure.profile, failure.tensor, failure.rank or 0)
        return next((m for m in self.checks[check].measurements if (m.profile, m.tensor, m.rank) == place), None)

    def budget_used(self, check: str, failure: Failure) -> float:
        """The share of its budget that the failing tensor used; infinite for a failure that has no figure."""
        return measured.budget_used if (measured := self.measurement(check, failure)) else math.inf

    def longest_size(self, profile: str | None) -> tuple[str, int] | None:
        """The size that this profile stretches most, against the first profile, with its length."""
        if profile not in self.profiles:
            return None
        usual, sizes = next(iter(self.profiles.values())).sizes, self.profiles[profile].sizes.items()
        return max(sizes, key=lambda size: size[1] / max(1, usual.get(size[0], 1)), default=None)

    def faults(self) -> dict[object, list[tuple[str, Failure]]]:
        """Its failures, by what is behind them: a known issue, an error, or else the check that they fail."""
        found: dict[object, list[tuple[str, Failure]]] = {}
        for name, failure in self.failures():
            cause: object = failure.known
            if cause is None and (failure.fatal or failure.raised):
                cause = (failure.fatal, failure.kind, failure.signal, failure.raised and gist(str(failure.raised)))
            elif cause is None:
                # Wrong values bring wrong gradients with them.
                cause = ("forward",) if name == "backward" and ("forward",) in found else (name,)
            found.setdefault(cause, []).append((name, failure))
        return found

    def failures(self) -> Iterator[tuple[str, Failure]]:
        return ((name, failure) for name, check in self.checks.items() for failure in check.failures)

    def failure_to_show(self) -> tuple[str, Failure]:
        """A crash, else the worst failure of the first failing check; unexpected ones before known ones."""

        def order(each: tuple[str, Failure]) -> tuple[object, ...]:
            name, failure = each
            lateness = list(self.checks).index(name)
            return not failure.fatal, failure.known is not None, not failure.profile, lateness, -self.budget_used(*each)

        return min(self.failures(), key=order)


class _Axes(Record):
    """What names a cell, spelled as in matrix.yaml."""

    id: str  # the other axes, joined by hyphens
    op: str  # in a run of pytest, the test's id
    kernel: str
    dtype: str
    autocast: str
    device: str
    world_size: int


class CellResult(Verdict, _Axes):
    """A cell: its axes, its verdict, and these."""

    seconds: float = 0.0  # spent on the verdict
    advice_seconds: float = 0.0  # spent on the workaround and the repro script
    known: list[KnownAs] | None = None  # the known issues, if together they cover every failure
    repro: str | None = None  # a script's path, relative to the results file
    timings: list[Timing] = []  # from `bench`
    not_timed: list[Untimed] = []
    # The files that the verdict rests on, with their signatures. Their paths are not for publishing.
    sources: SkipJsonSchema[dict[str, str]] = Field(default_factory=dict, exclude=True)

    @classmethod
    def of(cls, cell: Cell, verdict: Verdict) -> "CellResult":
        return cls(id=cell.id, **asdict(cell), **dict(verdict))

    @property
    def unexpected(self) -> bool:
        return self.failing and not self.known

    @property
    def is_swept(self) -> bool:
        return self.kernel == SWEPT

    @property
    def title(self) -> str:
        ranks = count(self.world_size, "rank")
        return " · ".join([self.op, self.kernel, self.dtype, f"autocast {self.autocast}", self.device, ranks])


@dataclass(frozen=True)
class Hardware:
    """Two runs are on the same hardware if all of this is the same."""

    cpu: str
    cpu_capability: str
    native_fp16: bool
    native_bf16: bool
    gpu: str | None

    def __str__(self) -> str:
        return " + ".join(filter(None, [f"{self.cpu} ({self.cpu_capability})", self.gpu]))


class Environment(Record):
    python: str
    platform: str
    packages: dict[str, str]
    cpu: str
    cpu_capability: str
    native_fp16: bool  # oneDNN has kernels for that dtype here
    native_bf16: bool  # likewise; on AVX-512 it emulates bf16
    gpu: str | None = None
    tf32: bool = False
    threads: int

    @property
    def hardware(self) -> Hardware:
        return Hardware(self.cpu, self.cpu_capability, self.native_fp16, self.native_bf16, self.gpu)


class Shard(Record):
    index: PositiveInt
    count: PositiveInt
    matrix: str  # a digest that all shards of one run share
    code: dict[str, dict[str, list[str]]] = {}  # by op and kernel: each module or file that it loaded, with its digests


class TrainingResult(Record):
    """Losses are on held-out data, and null where they are not finite."""

    model: str
    recipe: str
    description: str
    device: str
    world_size: PositiveInt
    accumulation: PositiveInt  # micro-batches in each step
    steps: PositiveInt
    seed: int
    status: Literal["pass", "fail", "error"]
    reason: str | None = None
    planted: bool  # the recipe is the planted fault, which must fail
    known: str | None  # why it is known to fall behind
    final_loss: float | None
    fp32_losses: list[float] = Field(min_length=2)  # by seed
    limit: float  # the highest final loss that passes
    curve: list[tuple[int, float | None]] = []  # pairs of step and loss
    lost_updates: float = 0.0  # the share that was lost to rounding
    skipped_steps: int = 0  # by GradScaler
    notes: list[str] = []  # any workaround

    @property
    def unexpected(self) -> bool:
        return self.status != ("fail" if self.planted else "pass") and not self.known


class ProfileNotes(Record):
    severity: Severity  # of a fault that shows on it
    finds: str = ""  # the fault that it is aimed at
    options: dict[str, str] = {}  # those that it changes


class OpNotes(Record):
    """What a reader needs to know of an op, without its code."""

    about: str
    weights: Literal["A", "B"] | None  # the side of a cell's A+B that its learned weights have
    profiles: dict[str, ProfileNotes]

    @property
    def severities(self) -> dict[str, Severity]:
        return {name: each.severity for name, each in self.profiles.items()}


class Results(Record):
    """The whole file."""

    format: int  # it is 1
    suite_version: str
    seed: int
    complete: bool  # false if the run stopped early; the cells that it did not reach are `not_run`
    known_issues: str | None = None  # in a run of pytest: the file that holds them, seen from the results' folder
    partial: bool = False  # it was made with `--quick`
    shard: Shard | None = None  # in a run with `--shard`
    environment: Environment
    scripts: dict[str, str] = {}  # repro scripts by path, in a joined or published file
    training: list[TrainingResult] = []
    ops: dict[str, OpNotes] = {}
    cells: list[CellResult]  # all that the matrix and the filters expand to
