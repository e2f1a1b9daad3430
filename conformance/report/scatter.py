"""Where things go in a plot of speed against error."""

import math
from dataclasses import dataclass

from conformance.report.speed import Entrant, Race

LEFT, RIGHT, TOP, BOTTOM = 38, 322, 10, 170
_LEAST_ERROR = 1e-8  # an exact result is drawn here
_LABEL_WIDTH = 13


@dataclass(frozen=True)
class Point:
    entrant: Entrant
    number: int  # its row in the table
    x: float
    y: float
    label_x: float


@dataclass(frozen=True)
class Plot:
    points: list[Point]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def plot(race: Race) -> Plot | None:
    """Both axes are logarithmic."""
    placed = [
        (each, number, math.log10(max(each.error, _LEAST_ERROR)), math.log2(each.speedup))
        for number, each in enumerate(race.entrants, 1)
        if each.error is not None and each.speedup
    ]
    if not placed:
        return None
    least, most = round(math.log10(_LEAST_ERROR)), max(-1, *(math.ceil(error) for *_, error, _ in placed))
    slowest, fastest = min(-1, *(math.floor(s) for *_, s in placed)), max(1, *(math.ceil(s) for *_, s in placed))

    def across(error: float) -> float:
        return round(LEFT + (error - least) / (most - least) * (RIGHT - LEFT), 1)

    def down(speed: float) -> float:
        return round(BOTTOM - (speed - slowest) / (fastest - slowest) * (BOTTOM - TOP), 1)

    points: list[Point] = []
    for entrant, number, error, speed in placed:
        x, y = across(error), down(speed)
        label_x = x + 6
        while any(abs(other.label_x - label_x) < _LABEL_WIDTH and abs(other.y - y) < 9 for other in points):
            label_x += _LABEL_WIDTH / 2
        points.append(Point(entrant, number, x, y, label_x))
    x_step, y_step = math.ceil((most - least) / 4), math.ceil((fastest - slowest) / 6)
    return Plot(
        points,
        [(across(power), f"1e{power}") for power in range(least, most + 1, x_step)],
        [
            (down(power), f"{2**power}×" if power >= 0 else f"1/{2**-power}")
            for power in range(slowest, fastest + 1)
            if power % y_step == 0
        ],
    )
