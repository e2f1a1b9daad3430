"""The workarounds of one finding, told so that no two lines are about the same cell."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

from conformance.report.grid import ranks
from conformance.report.table import Entry, grouped
from conformance.results.failure import Workaround

_AXES: list[Callable[[Entry], str]] = [
    lambda entry: f"for {entry.cell.kernel}",
    lambda entry: f"on {entry.cell.device}",
    lambda entry: f"with {entry.cell.dtype} tensors",
    lambda entry: "without autocast" if entry.cell.autocast == "off" else f"under {entry.cell.autocast} autocast",
    lambda entry: f"at {ranks(entry.cell.world_size)}",
    lambda entry: f"on torch {entry.edition.label}",
]


@dataclass(frozen=True)
class Cure:
    """A workaround that was seen to cure a finding, or the lack of one."""

    description: str | None
    entries: list[Entry]
    codes: dict[str, list[Entry]]  # each text, with the cells in which that very text ran
    scope: dict[str, list[Entry]]  # empty if it holds wherever the fault was seen

    def __str__(self) -> str:
        return (self.description or "no workaround found") + (f" ({', '.join(self.scope)})" if self.scope else "")


def cures_of(found: Mapping[Entry, Workaround | None]) -> list[Cure]:
    """From what cured the fault in each cell that has it. The widest comes first."""
    tried = (entry for entry, cure in found.items() if cure or entry.cell.advice_seconds)  # `bench` tries none
    groups = grouped(tried, lambda entry: cure.description if (cure := found[entry]) else None)
    cures = []
    for description, entries in sorted(groups.items(), key=lambda each: (each[0] is None, -len(each[1]))):
        codes: dict[str, list[Entry]] = {}
        for entry in reversed(entries):
            if cure := found[entry]:
                codes.setdefault(cure.code, []).append(entry)
        others = found.keys() - set(entries)
        cures.append(Cure(description, entries, codes, _scope(entries, list(others)) if others else {}))
    return cures


def _scope(entries: Sequence[Entry], others: Sequence[Entry]) -> dict[str, list[Entry]]:
    """The shortest phrases that take in all of `entries` and none of `others`."""
    scope: dict[str, list[Entry]] = {}
    left = list(entries)
    for size in range(1, len(_AXES) + 1):
        while left:
            choices = [_phrases(axes, left, others) for axes in combinations(_AXES, size)]
            best = max(choices, key=lambda phrases: (sum(map(len, phrases.values())), -len(phrases)))
            if not best:
                break
            scope |= best
            left = [entry for entry in left if not any(entry in covered for covered in best.values())]
    return scope | _phrases(_AXES, left, ())


def _phrases(
    axes: Sequence[Callable[[Entry], str]], entries: Sequence[Entry], others: Sequence[Entry]
) -> dict[str, list[Entry]]:
    def phrase(entry: Entry) -> str:
        return " ".join(axis(entry) for axis in axes)

    taken = set(map(phrase, others))
    return {words: own for words, own in grouped(entries, phrase).items() if words not in taken}
