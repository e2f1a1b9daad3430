"""Where things go in a plot of speed against error."""

import math
from dataclasses import dataclass

from conformance.report.speed import SizeTable, SpeedRow

LEFT, RIGHT, TOP, BOTTOM = 38, 322, 10, 170
_LEAST_ERROR = 1e-8  # an exact result is drawn here
_LABEL_WIDTH, _LABEL_HEIGHT = 14, 9
# Where a label may go, from its point, nearest first.
_OFFSETS = sorted(
    ((across, down * _LABEL_HEIGHT) for across in (11, -11, 25, -25) for down in range(-4, 5)),
    key=lambda offset: math.hypot(*offset),
)


@dataclass(frozen=True)
class Point:
    row: SpeedRow
    number: int  # its row in the table
    x: float
    y: float
    label: tuple[float, float]  # its middle


@dataclass(frozen=True)
class Plot:
    points: list[Point]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def plot(at_size: SizeTable) -> Plot | None:
    """Both axes are logarithmic."""
    placed = [
        (each, number, math.log10(max(each.error, _LEAST_ERROR)), math.log2(each.speedup))
        for number, each in enumerate(at_size.rows, 1)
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

    dots = [(across(error), down(speed)) for *_, error, speed in placed]
    points: list[Point] = []
    for (row, number, *_), (x, y) in zip(placed, dots, strict=True):
        points.append(Point(row, number, x, y, _free_place(x, y, dots, [each.label for each in points])))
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


def _free_place(
    x: float, y: float, dots: list[tuple[float, float]], labels: list[tuple[float, float]]
) -> tuple[float, float]:
    def is_free(place: tuple[float, float]) -> bool:
        taken = [(dot, 10) for dot in dots] + [(label, _LABEL_WIDTH) for label in labels]
        clear = all(abs(at[0] - place[0]) >= width or abs(at[1] - place[1]) >= _LABEL_HEIGHT for at, width in taken)
        return clear and TOP <= place[1] <= BOTTOM and place[0] <= RIGHT + 11

    places = [(round(x + across, 1), round(y + down, 1)) for across, down in _OFFSETS]
    return next(filter(is_free, places), places[0])
