"""The test that pytest-benchmark runs. `session.Benchmarks` gives it its parameters and its fixture."""

from collections.abc import Callable
from typing import Any


def test_time(benchmark: Any, timed: Callable[[Any], None]) -> None:
    timed(benchmark)
