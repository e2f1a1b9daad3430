"""Whether a pass would mean anything, and how large an error it rules out. Imports no torch."""

import math
from collections.abc import Iterable, Mapping

# By ("output" or "gradient", name): as `oracle.decoys.resolution` gives it.
Resolutions = Mapping[tuple[str, str], float | None]


def combined(by_profile: Iterable[Resolutions]) -> dict[tuple[str, str], float]:
    """Of each result that is not always zero: that of the first profile on which the decoys fail, or else inf."""
    found: dict[tuple[str, str], float] = {}
    for key, value in (item for each in by_profile for item in each.items()):
        if value is not None and found.get(key, math.inf) == math.inf:
            found[key] = value
    return found


def blind_spot(found: Mapping[tuple[str, str], float]) -> str | None:
    """Why a wrong kernel would have passed too."""
    if not found:
        return "the reference's results are all zero, so a kernel that returns zeros would pass; give another example"
    gradients = [value for (kind, _), value in found.items() if kind == "gradient"]
    blind = [name for (kind, name), value in found.items() if kind == "output" and value == math.inf]
    if blind := blind or ["the gradients"] * (set(gradients) == {math.inf}):
        return (
            f"rounding alone could change {', '.join(blind)} so much that zeros, or rows in the wrong order, would"
            " pass; give an example whose values do not cancel, or write the reference in a wider dtype"
        )
    return None


def notes_on(found: Mapping[tuple[str, str], float]) -> list[str]:
    blind = [f"{name}.grad" for (_, name), value in found.items() if value == math.inf]
    return [f"rounding alone could change {', '.join(blind)} so much that a wrong one would pass"] * bool(blind)


def coarsest(found: Mapping[tuple[str, str], float]) -> float:
    """Rounded up to two digits."""
    if not (value := max((each for each in found.values() if each < math.inf), default=0.0)):
        return 0.0
    step = 10 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.ceil(value / step) * step:.2g}")
