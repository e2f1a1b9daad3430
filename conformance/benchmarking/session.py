"""Timing judged cells, one at a time, in a pytest-benchmark session."""

import contextlib
import functools
import io
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytest

from conformance.benchmarking.jobs import TimingJob
from conformance.benchmarking.timer import NotTimedError, Timer
from conformance.errors import UsageError
from conformance.results.files import write_atomically
from conformance.results.model import CellResult
from conformance.running.drive import isolated_pytest
from conformance.running.plan import Plan

BENCHMARK_JSON = "benchmark.json"
_PARAMETERS = ("op", "kernel", "dtype", "autocast", "device", "world_size", "size", "phase")


class Benchmarks:
    """A pytest plugin. It hands a cell on when its last timing is over."""

    def __init__(
        self, plan: Plan, timer: Timer, verdicts: Mapping[str, CellResult], on_result: Callable[[CellResult], None]
    ) -> None:
        self._plan, self._timer, self._verdicts, self._on_result = plan, timer, verdicts, on_result
        judged = [cell for cell in plan.cells if cell.id in verdicts]
        self.timing_jobs = {
            _values(wanted): wanted for cell in judged for wanted in timer.timing_jobs(cell, verdicts[cell.id])
        }
        self.left = Counter(wanted.job.cell.id for wanted in self.timing_jobs.values())
        self.failure: BaseException | None = None

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        def parameters(values: tuple[object, ...], wanted: TimingJob) -> Any:
            cell = wanted.job.cell
            group = f"{cell.op} {cell.device} {wanted.size} {wanted.phase}"
            mark = pytest.mark.benchmark(timer=self._timer.clock, group=group)
            return pytest.param(*values, id=f"{cell.id}-{wanted.size}-{wanted.phase}", marks=mark)

        metafunc.fixturenames.extend(_PARAMETERS)
        metafunc.parametrize(_PARAMETERS, [parameters(*each) for each in self.timing_jobs.items()])

    @pytest.fixture
    def timed(self, request: pytest.FixtureRequest) -> Callable[[Any], None]:
        return functools.partial(self._time, self.timing_jobs[tuple(map(request.getfixturevalue, _PARAMETERS))])

    def pytest_runtest_makereport(self, call: pytest.CallInfo[object]) -> None:
        if call.excinfo:
            self.failure = call.excinfo.value
            pytest.exit(str(self.failure))

    # pytest-benchmark's own would name the host, and take a second to ask about the processor.
    @pytest.hookimpl(tryfirst=True)
    def pytest_benchmark_generate_machine_info(self) -> dict[str, Any]:
        return self._plan.environment.model_dump(exclude={"threads"})

    @pytest.hookimpl(tryfirst=True)
    def pytest_benchmark_generate_commit_info(self) -> dict[str, Any]:
        return {}

    def _time(self, wanted: TimingJob, benchmark: Any) -> None:
        result = self._verdicts[wanted.job.cell.id]
        with contextlib.suppress(NotTimedError):
            timing = self._timer.time(wanted, result, lambda one, rounds: benchmark.pedantic(one, rounds=rounds))
            told = timing.model_dump(include={"sizes", "threads", "speedup", "control", "memory"})
            benchmark.extra_info.update(told, status=result.status)
        self.left[result.id] -= 1
        if not self.left[result.id]:
            self._on_result(result)


def time_cells(
    plan: Plan, timer: Timer, verdicts: Mapping[str, CellResult], on_result: Callable[[CellResult], None], out: Path
) -> bool:
    """Hand on each of `verdicts` with its timings, unless the run is interrupted; return whether it was."""
    benchmarks, draft = Benchmarks(plan, timer, verdicts, on_result), plan.scratch / BENCHMARK_JSON
    for result in (result for result in verdicts.values() if result.id not in benchmarks.left):
        on_result(result)
    if not benchmarks.timing_jobs:
        return False
    here = Path(__file__).parent
    arguments = [
        str(here / "timed.py"),
        f"--rootdir={here}",
        "--import-mode=importlib",
        "-p",
        "pytest_benchmark.plugin",
    ]
    arguments += [f"--benchmark-json={draft}", f"--benchmark-storage={plan.scratch}", "--benchmark-quiet"]
    with contextlib.redirect_stdout(chatter := io.StringIO()):
        status = isolated_pytest(plan, arguments, [benchmarks])
    if benchmarks.failure:
        raise benchmarks.failure
    if draft.exists() and draft.stat().st_size:
        write_atomically(out / BENCHMARK_JSON, draft.read_bytes())
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.INTERRUPTED):
        raise UsageError(f"pytest-benchmark stopped before the end:\n{chatter.getvalue()[-2000:]}")
    return status == pytest.ExitCode.INTERRUPTED


def _values(wanted: TimingJob) -> tuple[object, ...]:
    return *asdict(wanted.job.cell).values(), wanted.size, wanted.phase
