"""Errors that are the user's to fix: shown as one message, with exit status 2."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


class UsageError(Exception):
    """Bad input. The message says where it is and what would be right."""


class WriteError(UsageError):
    """A full disk, or a folder that cannot be written to."""


class RankLostError(UsageError):
    """One of torchrun's processes is gone, so the run cannot go on."""


def one_of(kind: str, valid: Collection[str], name: object) -> str:
    """`name` as `valid` spells it, or else a ValueError."""
    if (word := str(name).strip().lower()) not in valid:
        raise ValueError(unknown(kind, name, valid))
    return word


def unknown(kind: str, name: object, valid: Iterable[str]) -> str:
    """Say that `name` is not a `kind`, with the nearest name that is."""
    choices = list(valid)
    return f"unknown {kind} {name!r}{suggestion(name, choices)} (valid: {', '.join(choices) or 'none'})"


def suggestion(name: object, valid: Iterable[str]) -> str:
    nearest = get_close_matches(str(name), list(valid), n=1, cutoff=0.5)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
