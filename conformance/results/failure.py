"""What went wrong in a cell, and what was left out of it. The fields' comments go into the docs."""

import re
from typing import Literal

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from conformance.results.record import Record, Worded, times
from conformance.spec.budget import Bound
from conformance.spec.severity import Severity

FailureKind = Literal[
    "raised",
    "not_a_drop_in",
    "wrong_shape",
    "wrong_device",
    "not_floating",
    "wrong_dtype",
    "dtypes_disagree",
    "wrong_values",
    "wrong_distribution",
    "not_finite",
    "no_gradient",
    "overwritten",
    "stray_write",
    "overrun",
    "swallowed",
    "flipped",
    "broken_promise",
    "silent_cast",
    "missed_overflow",
    "skipped_step",
    "off_rank_0",
    "crash",
    "hang",
    "other",
]
_GIST_WORDS = 30
_EXACT = 1e20  # times the floor, which only a result that nothing rounds can reach


def gist(text: str) -> str:
    """The first words less their figures, dtypes, addresses and paths, which vary while the fault stays the same."""
    return re.sub(r"[^\s\d/]*[\d/]\S*|Half|BFloat16", "#", " ".join(text.split()[:_GIST_WORDS]))


class Raised(Record):
    """An exception, in the kernel's own words."""

    type: str
    text: str

    def __str__(self) -> str:
        return f"{self.type}: {self.text}" if self.text else self.type


class Workaround(Record):
    name: str
    description: str
    code: str


class Failure(Worded):
    """Its `message` is made from these fields, and may be worded otherwise in a later release."""

    kind: FailureKind = "other"  # `other` is for an op's own check
    profile: str | None = None
    tensor: str | None = None
    rank: int | None = None
    phase: str | None = None  # wrong values in `backward` are those of the tensor's gradient
    variant: str | None = None  # how the kernel was run again; its spelling may change between releases
    raised: Raised | None = None
    signal: str | None = None  # the one that killed the process
    got: str | None = None
    due: str | None = None  # what was expected
    at: list[int] | None = None  # the index of the worst element
    remark: str | None = None  # any further words
    likely: str | None = None  # a likely cause
    detail: str | None = None  # a stack
    fatal: bool = False  # it ended the cell
    known: str | None = None  # the reason of the known issue that covers it
    severity: Severity | None = None
    input: str | None = None  # the name of the plainest input on which it was seen
    when: list[str] = []  # how that differs from the first profile; it passes without any one of these
    starts_at: dict[str, int] = {}  # the size, with about the least length at which it fails
    workaround: Workaround | None = None  # it cures this fault, though not the whole cell
    # These last only as long as the run. The first three go into the message, and the last into a repro script.
    how: SkipJsonSchema[str] = Field(default="", exclude=True)  # the variant, in words
    times_floor: SkipJsonSchema[float] = Field(default=0.0, exclude=True, allow_inf_nan=True)
    reduced: SkipJsonSchema[bool] = Field(
        default=False, exclude=True
    )  # the tensor is a gradient after the ranks' reduction
    bound: SkipJsonSchema[Bound | None] = Field(default=None, exclude=True)

    @property
    def cause(self) -> tuple[object, ...]:
        """What two failures of one fault share, whatever their figures."""
        return self.kind, self.phase, self.signal, self.raised and gist(str(self.raised))

    @property
    def label(self) -> str:
        return f"{self.tensor}.grad" if self.phase == "backward" else str(self.tensor)

    def in_words(self) -> str:
        tensor, got, expected, lead = self.tensor, self.got, self.due, f"{self.how}, " if self.how else ""
        values = lead + self.label + (", against the mean of the ranks' own," if self.reduced else "")
        example = f"got {got}, expected {expected}" + (f" at {self.at}" if self.at else "")
        row = " in its worst row" if self.bound and self.bound.elements else ""
        extent = f"{times(self.times_floor)} the rounding floor{row}" if self.times_floor < _EXACT else "not exact"
        if self.bound and self.bound.part == "element":
            extent = f"up to {times(self.times_floor)} the element's own rounding floor in {self.remark}"
        elif self.bound and self.bound.part != "row":
            words = ("high", "low") if self.bound.part == "shift" else ("large", "small")
            extent = f"biased: {abs(self.times_floor):.2%} too {words[self.times_floor < 0]} on average"
        sentences: dict[FailureKind, str] = {
            "raised": " ".join(filter(None, [self.phase, self.how, f"raised {self.raised}"])),
            "not_a_drop_in": f"the kernel is not a drop-in: {self.remark}",
            "wrong_shape": f"{tensor} has shape {got}, expected {expected}",
            "wrong_device": f"{tensor} is on {got}, expected {expected}",
            "not_floating": f"{tensor} holds {got}, expected {expected}",
            "wrong_dtype": f"{lead}{tensor} is {got}, expected {expected}",
            "dtypes_disagree": f"{lead}outputs and states disagree: {got}",
            "wrong_values": f"{values} is {extent} ({example})",
            "wrong_distribution": f"{values} {self.remark}",
            "not_finite": f"{values} is not finite where it should be, or the reverse ({self.remark}; {example})",
            "no_gradient": f"{lead}{tensor}.grad is None: backward does not reach it",
            "overwritten": f"{lead}{self.phase} overwrites {tensor}",
            "stray_write": f"it writes to memory that lies beside {tensor}, or between its elements",
            "overrun": f"{lead}{self.phase} writes past the end of {self.remark}",
            "swallowed": f"{values} is finite throughout, although it depends on that value",
            "flipped": f"{values} is infinite with the wrong sign",
            "broken_promise": f"{values} differs in {self.remark}",
            "silent_cast": f"backward returns {tensor}.grad in {got}, which autograd silently casts to {expected}",
            "missed_overflow": "the optimiser steps although the last rank's upstream gradient is inf",
            "skipped_step": "the step is skipped although nothing overflows",
            "off_rank_0": f"{self.remark} holds on rank 0 and fails on rank {self.rank}",
        }
        return sentences.get(self.kind, str(self.remark))


class Skip(Worded):
    kind: Literal["profile", "check", "setting"]
    name: str
    wanted: str | None = None  # a setting's value in the profile
    used: str | None = None
    reason: str | None = None
    refusal: Raised | None = None

    def in_words(self) -> str:
        if self.kind == "setting":
            return f"{self.name}={self.wanted} (ran with {self.used})"
        why = f"forward raised {self.refusal}" if self.refusal else self.reason
        return f"{self.kind} {self.name}" + (f" ({why})" if why else "")


class Untried(Record):
    """Something that was never varied, or never judged."""

    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


class Untimed(Worded):
    """Why a benchmark has no timing of one size and phase."""

    kind: Literal["too_slow", "failed"]
    size: str
    phase: str
    expected_seconds: float | None = None
    reason: str | None = None

    def in_words(self) -> str:
        if self.kind == "too_slow":
            return f"a call would take about {self.expected_seconds:.1f} s; --size {self.size} times it even so"
        return str(self.reason)
