"""A rank's line to whoever watches over it."""

from typing import Any, Protocol, TypeVar

from conformance.results.failure import Failure

Value = TypeVar("Value")


class Link(Protocol):
    world_size: int

    def enter(self, activity: str | None, **blame: Any) -> None:
        """Say what the kernel is doing, if anything. `blame` has the fields of the failure if the rank dies there."""

    def gather(self, value: Value, breakdown: Failure | None = None) -> list[Value]:
        """Every rank's `value`. `trouble` is what has just gone wrong on this one."""


class LocalLink:
    """The line of a lone rank that nobody supervises."""

    world_size = 1

    def enter(self, activity: str | None, **blame: Any) -> None:
        """There is nobody to tell."""

    def gather(self, value: Value, breakdown: Failure | None = None) -> list[Value]:
        return [value]


class Aside(LocalLink):
    """The line of a rank while it works without the others."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def enter(self, activity: str | None, **blame: Any) -> None:
        self._link.enter(activity, **blame)
