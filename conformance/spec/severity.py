"""How ordinary the input is that brings a fault out."""

from collections.abc import Iterable
from typing import Literal, get_args

Severity = Literal["everyday", "at_scale", "extreme"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)  # the worst first


def rank(severity: Severity | None) -> int:
    """Results of older releases have none, and must not look harmless for that."""
    return SEVERITIES.index(severity or "everyday")


def worst(severities: Iterable[Severity | None]) -> Severity | None:
    return min(severities, key=rank, default=None)
