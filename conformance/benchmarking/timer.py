"""The supervisor's part of a benchmark: what to time in each cell, and what came of it."""

from collections.abc import Callable, Iterator, Sequence
from statistics import median, quantiles

from conformance.api.op import BENCH_SIZES
from conformance.matrix.cell import Cell
from conformance.matrix.known_issues import mark_known
from conformance.results.model import CellResult, Timing, phases_at
from conformance.results.privacy import anonymise
from conformance.running.plan import Plan
from conformance.running.runner import job_for
from conformance.running.verdict import add_mishap
from conformance.workers.cluster import Cluster
from conformance.workers.group import Mishap, Site
from conformance.workers.messages import Heat, Ready, Round, WarmUp
from conformance.workers.pool import Pool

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

    def heats(self, cell: Cell, verdict: CellResult) -> Iterator[Heat]:
        if verdict.status in ("pass", "fail"):
            job, offered = job_for(self._plan, cell), self._plan.bench_sizes[cell.op]
            for size in (size for size in BENCH_SIZES if size in offered and size in (self._sizes or offered)):
                yield from (Heat(job, size, phase, self._threads) for phase in phases_at(cell.world_size))

    def time(self, heat: Heat, result: CellResult, repeat: Callable[[Callable[[], None], int], object]) -> Timing:
        """Add a timing to `result`. `repeat` calls a round so many times."""
        if result.status not in ("pass", "fail"):
            raise self._left_out(heat, result, f"it ended in a {result.status} at an earlier size")
        may_be_left_out = not self._sizes and any(each.phase == heat.phase for each in result.timings)
        slowdown = max(1 / each.speedup for each in result.timings[-2:]) if may_be_left_out else None
        ready = self._ask(heat, result, WarmUp(heat, slowdown))
        if not isinstance(ready, Ready):
            raise self._left_out(heat, result, str(ready))
        rounds: list[tuple[float, float]] = []

        def one_round() -> None:
            answer = self._ask(heat, result, Round(len(rounds)))
            assert isinstance(answer, tuple)
            rounds.append(answer)
            self.clock.now += answer[0]

        repeat(one_round, _rounds(ready.round_seconds))
        result.timings = [*result.timings, _timing(heat, ready, rounds)]
        return result.timings[-1]

    def close(self) -> None:
        self._pool.close()

    def _ask(self, heat: Heat, result: CellResult, request: WarmUp | Round) -> object:
        outcome = self._pool.request(heat.job, request)
        if outcome.mishap is None:
            return outcome.answer
        if _is_a_new_fault(outcome.mishap, result):
            add_mishap(result, outcome.mishap)
            mark_known(result, self._plan.known_issues)
        raise self._left_out(heat, result, outcome.mishap.message)

    def _left_out(self, heat: Heat, result: CellResult, reason: str) -> NotTimedError:
        result.untimed = result.untimed | {f"{heat.size} {heat.phase}": reason}
        anonymise(result, [heat.job.op.folder])
        return NotTimedError(reason)


def _rounds(round_seconds: float) -> int:
    """A long call averages out much of the noise by itself."""
    fewest = 3 if round_seconds > _SECONDS_PER_TIMING / 2 else 5
    return max(fewest, min(25, int(_SECONDS_PER_TIMING / round_seconds)))


def _is_a_new_fault(mishap: Mishap, result: CellResult) -> bool:
    """A kernel that has raised on one of the cell's profiles has been judged for that already."""
    said = [*result.skipped, *(failure.message for name, failure in result.failures() if name == "runs")]
    has_raised = any(" raised " in text or "not a drop-in" in text for text in said)
    return mishap.status != "error" and not (mishap.status == "fail" and has_raised)


def _timing(heat: Heat, ready: Ready, rounds: Sequence[tuple[float, float]]) -> Timing:
    def rounded(value: float) -> float:
        return float(f"{value:.4g}")

    own, controls = ([rounded(each) for each in side] for side in zip(*rounds, strict=True))
    lower, _, upper = quantiles(own, n=4, method="inclusive")
    return Timing(
        size=heat.size,
        phase=heat.phase,
        sizes=ready.sizes,
        threads=heat.threads,
        median=rounded(median(own)),
        iqr=rounded(upper - lower),
        speedup=rounded(median(control / seconds for seconds, control in rounds)),
        control=ready.control,
        seconds=own,
        control_seconds=controls,
        memory=ready.memory,
        control_memory=ready.control_memory,
    )
