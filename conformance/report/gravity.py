"""How bad a fault is: how ordinary its trigger, from what size, and how large its error."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from conformance.results.failure import Failure
from conformance.results.model import Verdict
from conformance.results.record import share
from conformance.spec.severity import Severity, rank, worst

SEVERITY_WORDS: dict[Severity, str] = {"everyday": "every day", "at_scale": "at scale", "extreme": "only at extremes"}
Sighting = tuple[Verdict, str, Failure]  # with its check


@dataclass(frozen=True)
class Gravity:
    severity: Severity | None
    size: str  # where it starts, in words
    error: float | None  # relative; inf if it is not finite, and None if the fault has no figure
    stops: bool  # it raises, crashes or hangs

    @classmethod
    def of(cls, sightings: Iterable[Sighting]) -> "Gravity":
        """By the most ordinary of them."""
        sightings = list(sightings)
        severity = worst(failure.severity for *_, failure in sightings)
        ordinary = [each for each in sightings if rank(each[2].severity) == rank(severity)]
        measured = filter(None, (verdict.measurement(check, failure) for verdict, check, failure in ordinary))
        errors = [math.inf if each.whole is None else each.relative for each in measured]
        return cls(
            severity,
            _size_in_words(ordinary) if severity == "at_scale" else "",
            max((each for each in errors if each), default=None),
            any(failure.fatal or failure.raised for *_, failure in ordinary),
        )

    @property
    def order(self) -> tuple[int, float]:
        """The worst comes first."""
        return rank(self.severity), -(math.inf if self.stops else self.error or 0)

    def __str__(self) -> str:
        error = "not finite" if self.error == math.inf else self.error and f"up to {share(self.error)} off"
        return ", ".join(
            str(part) for part in (self.severity and SEVERITY_WORDS[self.severity], self.size, error) if part
        )


def _size_in_words(sightings: list[Sighting]) -> str:
    found = [size for *_, failure in sightings for size in failure.starts_at.items()]
    seen = filter(None, (verdict.longest_size(failure.profile) for verdict, _, failure in sightings))
    if (least := min(found or seen, key=lambda size: size[1], default=None)) is None:
        return ""
    name, length = least
    amount = f"about {float(f'{length:.2g}'):,.0f}" if found else f"{length:,}"
    return ("from " if found else "seen at ") + (f"{amount} {name}" if name.endswith("s") else f"a {name} of {amount}")
