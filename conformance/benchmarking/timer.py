"""The supervisor's part of a benchmark: what to time in each cell, and what came of it."""

from collections.abc import Callable, Iterator, Sequence
from statistics import median, quantiles
from typing import Any

from conformance.benchmarking.jobs import Ready, TimingJob
from conformance.isolation.cluster import Cluster
from conformance.isolation.group import Site
from conformance.isolation.messages import Mishap, Request
from conformance.isolation.pool import Pool
from conformance.matrix.known_issues import mark_known
from conformance.results.failure import Untimed
from conformance.results.model import CellResult, Timing, phases_at
from conformance.results.privacy import anonymise
from conformance.running.plan import Plan
from conformance.spec.cell import Cell
from conformance.spec.op import BENCH_SIZES

_SECONDS_PER_TIMING = 0.25


class NotTimedError(Exception):
    """The reason is in the cell's result."""


class Clock:
    """pytest-benchmark's timer. It moves only by the time that a worker reports."""

    __name__ = "worker_clock"

    def __init__(self) -> None:
        self.now = 0.0

    def __call__(self) -> float:
        return self.now


class Timer:
    def __init__(self, plan: Plan, sizes: Sequence[str], threads: int, cluster: Cluster | None) -> None:
        self.clock = Clock()
        self._plan, self._sizes, self._threads = plan, sizes, threads
        self._pool = Pool(Site(plan.servers, plan.scratch, cluster), plan.settings.timeout, most_warm_groups=2)

    def timing_jobs(self, cell: Cell, verdict: CellResult) -> Iterator[TimingJob]:
        if verdict.status in ("pass", "fail"):
            job, offered = self._plan.job(cell), self._plan.bench_sizes[cell.op]
            if not offered:
                reason = "sharded ops and optimizers are judged, and not timed"
                verdict.not_timed = [Untimed(kind="failed", size="typical", phase="forward", reason=reason)]
            for size in (size for size in BENCH_SIZES if size in offered and size in (self._sizes or offered)):
                phases = [each for each in phases_at(cell.world_size) if each == "forward" or not verdict.forward_only]
                yield from (TimingJob(job, size, phase, self._threads) for phase in phases)

    def time(
        self, wanted: TimingJob, result: CellResult, repeat: Callable[[Callable[[], None], int], object]
    ) -> Timing:
        """Add a timing to `result`. `repeat` calls a round so many times."""
        if result.status not in ("pass", "fail"):
            raise _failed(wanted, result, f"it ended in a {result.status} at an earlier size")
        may_be_left_out = not self._sizes and any(each.phase == wanted.phase for each in result.timings)
        slowdown = max(1 / each.speedup for each in result.timings[-2:]) if may_be_left_out else None
        ready = self._ask(wanted, result, "warm_up", wanted, slowdown)
        if isinstance(ready, Untimed):
            raise _left_out(wanted, result, ready)
        rounds: list[tuple[float, float]] = []

        def one_round() -> None:
            rounds.append(self._ask(wanted, result, "one_round", len(rounds)))
            self.clock.now += rounds[-1][0]

        repeat(one_round, _rounds(ready.round_seconds))
        result.timings = [*result.timings, _timing(wanted, ready, rounds)]
        return result.timings[-1]

    def close(self) -> None:
        self._pool.close()

    def _ask(self, wanted: TimingJob, result: CellResult, handler: str, *arguments: object) -> Any:
        outcome = self._pool.request(wanted.job.group, Request(f"conformance.benchmarking.rounds:{handler}", arguments))
        if (mishap := outcome.mishap) is None:
            return outcome.answer
        if _is_a_new_fault(mishap, result):
            result.end(mishap.status, mishap.failure)
            mark_known(result, self._plan.known_issues)
        raise _failed(wanted, result, mishap.failure.message)


def _failed(wanted: TimingJob, result: CellResult, reason: str) -> NotTimedError:
    return _left_out(wanted, result, Untimed(kind="failed", size=wanted.size, phase=wanted.phase, reason=reason))


def _left_out(wanted: TimingJob, result: CellResult, untimed: Untimed) -> NotTimedError:
    result.not_timed = [*result.not_timed, untimed]
    anonymise(result, [wanted.job.op.folder])
    return NotTimedError()


def _rounds(round_seconds: float) -> int:
    """A long call averages out much of the noise by itself."""
    fewest = 3 if round_seconds > _SECONDS_PER_TIMING / 2 else 5
    return max(fewest, min(25, int(_SECONDS_PER_TIMING / round_seconds)))


def _is_a_new_fault(mishap: Mishap, result: CellResult) -> bool:
    """A kernel that has raised on one of the cell's profiles has been judged for that already."""
    stopped = any(name == "runs" and each.kind in ("raised", "not_a_drop_in") for name, each in result.failures())
    has_raised = stopped or any(skip.refusal for skip in result.skips)
    return mishap.status != "error" and not (mishap.status == "fail" and has_raised)


def _timing(wanted: TimingJob, ready: Ready, rounds: Sequence[tuple[float, float]]) -> Timing:
    def rounded(value: float) -> float:
        return float(f"{value:.4g}")

    own, controls = ([rounded(each) for each in side] for side in zip(*rounds, strict=True))
    lower, _, upper = quantiles(own, n=4, method="inclusive")
    return Timing(
        size=wanted.size,
        phase=wanted.phase,
        sizes=ready.sizes,
        threads=wanted.threads,
        median=rounded(median(own)),
        iqr=rounded(upper - lower),
        speedup=rounded(median(control / seconds for seconds, control in rounds)),
        control=ready.control,
        seconds=own,
        control_seconds=controls,
        memory=ready.memory,
        control_memory=ready.control_memory,
    )
