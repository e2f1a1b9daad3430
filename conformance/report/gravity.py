"""How bad a fault is: how ordinary its trigger, from what size, and how large its error."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from conformance.report.conditions import Sighting, condition_of
from conformance.results.record import share
from conformance.spec.severity import Severity, rank, worst

SEVERITY_WORDS: dict[Severity, str] = {"everyday": "every day", "at_scale": "at scale", "extreme": "only at extremes"}
_MUCH = 3  # times
_LEAST_TOLD = 1e-5
_WHOLLY_WRONG = 1.01  # an error larger than the true values, of which a percentage says nothing more


@dataclass(frozen=True)
class Gravity:
    severity: Severity | None
    size: str  # where it starts, in words
    error: float | None  # relative; inf if it is not finite, and None if the fault has no figure
    error_at_scale: float | None  # of an everyday fault, if it grows much larger there
    stops: bool  # it raises, crashes or hangs
    when: str  # what it needs, if these are the sightings of one fault

    @classmethod
    def of(cls, sightings: Iterable[Sighting]) -> "Gravity":
        """By the most ordinary of them."""
        sightings = list(sightings)
        severity = worst(failure.severity for *_, failure in sightings)
        ordinary = [each for each in sightings if rank(each[2].severity) == rank(severity)]
        error, larger = _error(ordinary), _error([each for each in sightings if each[2].severity == "at_scale"])
        return cls(
            severity,
            _size_in_words(ordinary) if severity == "at_scale" else "",
            error,
            larger if error and larger and larger > _MUCH * error and _off_by(larger) != _off_by(error) else None,
            any(failure.fatal or failure.raised for *_, failure in ordinary),
            condition_of(ordinary),
        )

    @property
    def order(self) -> tuple[int, bool, float]:
        """The worst comes first."""
        error = math.inf if self.stops else self.error_at_scale or self.error or 0
        return rank(self.severity), self.is_conditional, -error

    @property
    def is_conditional(self) -> bool:
        """Its values and sizes are ordinary, and yet not every caller meets it."""
        return bool(self.when) and self.severity == "everyday"

    @property
    def headline(self) -> str:
        """For a reader who is shown `when` beside it."""
        return self._in_words("conditional") if self.is_conditional else str(self)

    def __str__(self) -> str:
        return self._in_words(SEVERITY_WORDS[self.severity] if self.severity else "")

    def _in_words(self, how_often: str) -> str:
        parts = [how_often, self.size, _off_by(self.error)]
        parts += [f"and {_off_by(self.error_at_scale)} at scale"] if self.error_at_scale else []
        return ", ".join(filter(None, parts))


def _error(sightings: list[Sighting]) -> float | None:
    measured = filter(None, (verdict.measurement(check, failure) for verdict, check, failure in sightings))
    return max(filter(None, (math.inf if each.whole is None else each.relative for each in measured)), default=None)


def _off_by(error: float | None) -> str:
    if not error:
        return ""
    if error > _WHOLLY_WRONG:
        return "not finite" if error == math.inf else "wholly wrong"
    return f"up to {share(error)} off" if error >= _LEAST_TOLD else f"under {share(_LEAST_TOLD)} off"


def _size_in_words(sightings: list[Sighting]) -> str:
    found = [size for *_, failure in sightings for size in failure.starts_at.items()]
    seen = filter(None, (verdict.longest_size(failure.profile) for verdict, _, failure in sightings))
    if (least := min(found or seen, key=lambda size: size[1], default=None)) is None:
        return ""
    name, length = least
    name = "length" if name.rstrip("0123456789").endswith("dim") else name  # an axis that has only a number
    amount = f"about {float(f'{length:.2g}'):,.0f}" if found else f"{length:,}"
    return ("from " if found else "seen at ") + (f"{amount} {name}" if name.endswith("s") else f"a {name} of {amount}")
