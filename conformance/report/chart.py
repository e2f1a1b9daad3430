"""Where things go in a chart of some series, with a logarithmic vertical axis. chart.html draws it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[tuple[float, float]]
    marks: Mapping[Any, Any] | None = None  # by x; with these, it is drawn as dots and not as a line


@dataclass(frozen=True)
class Chart:
    series: Sequence[Series]
    x_label: str
    width: int = 440
    flags: Sequence[tuple[float, str]] = ()  # places along x, each with a label
    left, top, bottom = 44, 8, 200

    def x(self, value: float) -> float:
        return round(self.left + value / self._x_end * (self.width - self.left - 14), 1)

    def y(self, value: float) -> float:
        least, most = self._y_range
        share = (math.log10(max(value, 1e-30)) - least) / (most - least)
        return round(self.bottom - min(1, max(0, share)) * (self.bottom - self.top), 1)

    def path(self, series: Series) -> str:
        return " ".join(f"{self.x(x)},{self.y(y)}" for x, y in series.points)

    @property
    def x_ticks(self) -> list[int]:
        steps = (digit * 10**power for power in range(9) for digit in (1, 2, 5))
        return list(range(0, int(self._x_end) + 1, next(step for step in steps if self._x_end / step <= 8)))

    @property
    def y_ticks(self) -> list[float]:
        least, most = self._y_range
        digits = (1,) if most - least > 3 else (1, 2, 5) if most - least > 0.8 else (1, 1.5, 2, 3, 4, 5, 7)
        ticks = (digit * 10.0**power for power in range(math.floor(least), math.ceil(most) + 1) for digit in digits)
        return [tick for tick in ticks if least <= math.log10(tick) <= most]

    @cached_property
    def _x_end(self) -> float:
        return max([1, *(x for each in self.series for x, _ in each.points), *(x for x, _ in self.flags)])

    @cached_property
    def _y_range(self) -> tuple[float, float]:
        logarithms = [math.log10(y) for each in self.series for _, y in each.points if 0 < y < math.inf] or [0.0]
        return max(min(logarithms), max(logarithms) - 8) - 0.1, max(logarithms) + 0.1
