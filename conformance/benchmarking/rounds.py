"""A worker's part of a benchmark: a kernel and its control, warmed up and then timed in turns."""

import contextlib
import functools
import gc
import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch

from conformance.benchmarking.jobs import Ready, TimingJob
from conformance.benchmarking.timed_kernel import TimedKernel
from conformance.checking.link import Link
from conformance.checking.raised import Breakdown
from conformance.devices.base import Device
from conformance.isolation.messages import Mishap, MishapError
from conformance.isolation.worker import Worker
from conformance.loading import load_kernel, load_op, load_op_for
from conformance.oracle.marks import Exact
from conformance.oracle.problem import Problem
from conformance.oracle.reference import call_reference
from conformance.oracle.runs import CannotJudgeError
from conformance.results.failure import Untimed
from conformance.results.model import Footprint
from conformance.running.handlers import Rank, on_this_machine
from conformance.spec.cell import Source
from conformance.spec.op import Op, OtherProblem, Profile
from conformance.spec.precision import Precision
from conformance.torch_state import allow_tf32, pin

_BATCH_SECONDS = 0.002  # of calls in a row, before the other takes its turn
_MOST_CALLS = 50
_WARM_SECONDS = 0.01
_LONGEST_CALL = 0.3  # seconds, unless its size was asked for
_ACCELERATOR_BATCHES = 16  # times the CPU's


def warm_up(timing: TimingJob, slowdown: float | None) -> Ready | Untimed:
    """`slowdown` is against the control at a smaller size, if this size may be left out as too slow."""
    return _rounds().warm_up(replace(timing, job=on_this_machine(timing.job)), slowdown)


def one_round(number: int) -> tuple[float, float]:
    """Time what was warmed up last."""
    return _rounds().round(number)


@functools.cache
def _rounds() -> "Rounds":
    return Rounds(Rank.current.device, Worker.current)


class Rounds:
    """Keeps its kernels between the rounds, and between the phases of one size."""

    def __init__(self, device: Device, link: Link) -> None:
        self._device, self._link = device, link
        self._built_for: TimingJob | None = None
        self._controls_op: Source | None = None
        self._controls: dict[str, TimedKernel] = {}  # by their settings
        self._warm_controls: dict[tuple[TimedKernel, str], tuple[Footprint, float]] = {}

    def warm_up(self, timing: TimingJob, slowdown: float | None) -> Ready | Untimed:
        self._timing = timing
        op = _at_its_real_size(load_op(timing.job.op), timing)
        profile = _sized_profile(op, timing)
        with self._working(kernel=False):
            self._control = self._control_for(op, profile)
            if (self._control, timing.phase) not in self._warm_controls:
                self._warm_controls[self._control, timing.phase] = self._warm(self._control)
        control_memory, control_seconds = self._warm_controls[self._control, timing.phase]
        expected = control_seconds * (slowdown or 0)
        if expected > _LONGEST_CALL:
            return Untimed(kind="too_slow", size=timing.size, phase=timing.phase, expected_seconds=round(expected, 3))
        if self._built_for != replace(timing, phase="forward"):
            self._build(
                _at_its_real_size(load_op_for(timing.job.op, timing.job.kernel, self._device.kind), timing), profile
            )
        with self._working(kernel=True):
            memory, seconds = self._warm(self._kernel)
        self._calls = [min(_MOST_CALLS, math.ceil(_BATCH_SECONDS / each)) for each in (seconds, control_seconds)]
        return Ready(
            sizes={name: profile.settings[name] for name in op.sizes},
            control="stock" if op.stock else "reference",
            round_seconds=self._calls[0] * seconds + self._calls[1] * control_seconds,
            memory=memory,
            control_memory=control_memory,
        )

    def round(self, number: int) -> tuple[float, float]:
        """The seconds that one call takes: the kernel's, and the control's. Each goes first every other time."""
        seconds = {}
        for side in (0, 1) if number % 2 else (1, 0):
            with self._working(kernel=side == 0):
                seconds[side] = self._batch((self._kernel, self._control)[side], self._calls[side])
        return self._slowest(seconds[0]), self._slowest(seconds[1])

    def _control_for(self, op: Op, profile: Profile) -> TimedKernel:
        job = self._timing.job
        if self._controls_op != job.op:
            self._controls, self._warm_controls, self._controls_op = {}, {}, job.op
        if (key := repr(profile.settings)) not in self._controls:
            if op.plain is not None:
                kernel = op.control()
            elif op.stock:
                kernel = load_kernel(None, op)
            else:
                kernel, op = self._reference(op), replace(op, call_function=_call_reference, build_module=None)
            self._controls[key] = TimedKernel(kernel, self._problem(op, profile, Precision()), self._device)
        return self._controls[key]

    def _reference(self, op: Op) -> Any:
        def on_the_device(profile: Profile, **tensors: torch.Tensor) -> Any:
            with where:
                return call_reference(op, profile, Exact(), tensors)

        where = self._device.activate()
        return on_the_device

    def _build(self, op: Op, profile: Profile) -> None:
        job = self._timing.job
        self._built_for = None
        vars(self).pop("_kernel", None)
        gc.collect()
        torch.compiler.reset()  # or a second shape would be compiled as dynamic, and a ninth not at all
        problem = self._problem(op, profile, job.cell.precision)
        with self._working(kernel=True):
            self._kernel = TimedKernel(load_kernel(job.kernel, op), problem, self._device)
        self._built_for = replace(self._timing, phase="forward")

    def _problem(self, op: Op, profile: Profile, precision: Precision) -> Problem:
        return Problem.draw(op, profile, precision, self._device.kind, self._timing.job.config.seed, self._device.rank)

    def _warm(self, timed: TimedKernel) -> tuple[Footprint, float]:
        phase = self._timing.phase
        timed.seconds(phase)
        memory, seconds = timed.footprint(phase)
        if (seconds := self._slowest(seconds)) < _WARM_SECONDS:
            seconds = self._slowest(self._batch(timed, min(_MOST_CALLS, math.ceil(_WARM_SECONDS / seconds))))
        return memory, seconds

    def _batch(self, timed: TimedKernel, calls: int) -> float:
        if self._link.world_size > 1:
            torch.distributed.barrier()
        if calls > 2:  # so brief that refilling the processor's caches would show
            timed.seconds(self._timing.phase)
        return fmean(timed.seconds(self._timing.phase) for _ in range(calls))

    def _slowest(self, seconds: float) -> float:
        return max(self._link.gather(seconds))

    @contextlib.contextmanager
    def _working(self, *, kernel: bool) -> Iterator[None]:
        timing = self._timing
        how = f"at the benchmark's {timing.size} size"
        pin()
        if kernel and timing.job.config.precision.products == "tf32":
            allow_tf32()
        torch.set_num_threads(timing.threads)
        self._link.enter(f"{timing.phase} {how}" if kernel else None)
        gc.disable()
        try:
            yield
        except Exception as error:
            failure = Breakdown.of(
                error, phase=timing.phase if kernel else None, how=how if kernel else "the control"
            ).failure
            no_room = isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate" in str(error)
            raise MishapError(Mishap("fail" if kernel and not no_room else "error", failure)) from None
        finally:
            gc.enable()
        self._link.enter(None)


def _at_its_real_size(op: Op, timing: TimingJob) -> Op:
    """A problem that was shrunk is timed as it was written, where it was judged so."""
    for profile in timing.job.config.limits.profiles_of(op) if timing.job.cell.world_size == 1 else ():
        with contextlib.suppress(CannotJudgeError):
            if isinstance(profile, OtherProblem) and timing.job.config.effort >= 1:
                return profile.op()
    return op


def _sized_profile(op: Op, timing: TimingJob) -> Profile:
    limits = timing.job.config.limits
    plainest, sizes = limits.profiles_of(op)[0], dict(op.bench_sizes.get(timing.size, {}))
    if sizes and timing.job.cell.device != "cpu":
        sizes[next(iter(sizes))] *= _ACCELERATOR_BATCHES
    return limits.fit(op, Profile(timing.size, **plainest.settings | sizes))


def _call_reference(reference: Any, profile: Profile, **tensors: torch.Tensor) -> Any:
    return reference(profile, **tensors)
