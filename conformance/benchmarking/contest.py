"""A worker's part of a benchmark: a kernel and its control, warmed up and then timed in turns."""

import contextlib
import gc
import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch

from conformance.api.op import Op, Profile
from conformance.benchmarking.contender import Contender
from conformance.devices.cpu import Device
from conformance.judging.global_state import pin_global_state
from conformance.judging.loading import load_kernel, load_op
from conformance.judging.profiles import fit_profile, selected_profiles
from conformance.judging.raised import Raised
from conformance.matrix.cell import Source
from conformance.oracle.floor import Exact
from conformance.oracle.precision import Precision
from conformance.oracle.problem import Problem
from conformance.results.model import TOO_SLOW, Footprint
from conformance.workers.messages import GaveUp, Heat, Link, Ready, Round, WarmUp

_BATCH_SECONDS = 0.002  # of calls in a row, before the other takes its turn
_MOST_CALLS = 50
_WARM_SECONDS = 0.01
_LONGEST_CALL = 0.3  # seconds, unless its size was asked for
_ACCELERATOR_BATCHES = 16  # times the CPU's


class GiveUpError(Exception):
    """With a GaveUp. The ranks may be anywhere, so the supervisor ends them all."""


class Contest:
    """Keeps its contenders between the rounds, and between the phases of one size."""

    def __init__(self, device: Device, link: Link) -> None:
        self._device, self._link = device, link
        self._built_for: Heat | None = None
        self._controls_op: Source | None = None
        self._controls: dict[str, Contender] = {}  # by their settings
        self._warm_controls: dict[tuple[Contender, str], tuple[Footprint, float]] = {}

    def warm_up(self, request: WarmUp) -> Ready | str:
        """Or say why this size is left out."""
        self._heat = heat = request.heat
        op = load_op(heat.job.op)
        profile = _sized_profile(op, heat)
        with self._working(kernel=False):
            self._control = self._control_for(op, profile)
            if (self._control, heat.phase) not in self._warm_controls:
                self._warm_controls[self._control, heat.phase] = self._warm(self._control)
        control_memory, control_seconds = self._warm_controls[self._control, heat.phase]
        expected = control_seconds * (request.slowdown or 0)
        if expected > _LONGEST_CALL:
            return f"{TOO_SLOW} about {expected:.1f} s; --size {heat.size} times it even so"
        if self._built_for != replace(heat, phase="forward"):
            self._build(op, profile)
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

    def round(self, request: Round) -> tuple[float, float]:
        """The seconds that one call takes: the kernel's, and the control's. Each goes first every other time."""
        seconds = {}
        for side in (0, 1) if request.number % 2 else (1, 0):
            with self._working(kernel=side == 0):
                seconds[side] = self._batch((self._kernel, self._control)[side], self._calls[side])
        return self._slowest(seconds[0]), self._slowest(seconds[1])

    def _control_for(self, op: Op, profile: Profile) -> Contender:
        job = self._heat.job
        if self._controls_op != job.op:
            self._controls, self._warm_controls, self._controls_op = {}, {}, job.op
        if (key := repr(profile.settings)) not in self._controls:
            kernel = load_kernel(None, op) if op.stock else self._reference(op)
            op = op if op.stock else replace(op, call_function=_call_reference, build_module=None)
            precision = Precision.of(replace(job.cell, dtype="fp32", autocast="off"), op.dtypes)
            self._controls[key] = Contender(kernel, self._problem(op, profile, precision), self._device)
        return self._controls[key]

    def _reference(self, op: Op) -> Any:
        def on_the_device(profile: Profile, **tensors: torch.Tensor) -> Any:
            with where:
                return op.reference(profile, Exact(), **tensors)

        where = self._device.activate()
        return on_the_device

    def _build(self, op: Op, profile: Profile) -> None:
        job = self._heat.job
        self._built_for = None
        vars(self).pop("_kernel", None)
        gc.collect()
        torch.compiler.reset()  # or a second shape would be compiled as dynamic, and a ninth not at all
        problem = self._problem(op, profile, Precision.of(job.cell, op.dtypes))
        with self._working(kernel=True):
            self._kernel = Contender(load_kernel(job.kernel.source, op), problem, self._device)
        self._built_for = replace(self._heat, phase="forward")

    def _problem(self, op: Op, profile: Profile, precision: Precision) -> Problem:
        return Problem.draw(op, profile, precision, self._heat.job.seed, self._device.rank)

    def _warm(self, contender: Contender) -> tuple[Footprint, float]:
        phase = self._heat.phase
        contender.seconds(phase)
        memory, seconds = contender.footprint(phase)
        if (seconds := self._slowest(seconds)) < _WARM_SECONDS:
            seconds = self._slowest(self._batch(contender, min(_MOST_CALLS, math.ceil(_WARM_SECONDS / seconds))))
        return memory, seconds

    def _batch(self, contender: Contender, calls: int) -> float:
        if self._link.world_size > 1:
            torch.distributed.barrier()
        if calls > 2:  # so brief that refilling the processor's caches would show
            contender.seconds(self._heat.phase)
        return fmean(contender.seconds(self._heat.phase) for _ in range(calls))

    def _slowest(self, seconds: float) -> float:
        return max(self._link.gather(seconds, None))

    @contextlib.contextmanager
    def _working(self, *, kernel: bool) -> Iterator[None]:
        heat = self._heat
        activity = f"{heat.phase} at the benchmark's {heat.size} size"
        pin_global_state()
        torch.set_num_threads(heat.threads)
        self._link.enter(None, activity if kernel else None)
        gc.disable()
        try:
            yield
        except Exception as error:
            raised = Raised.of(error, activity if kernel else "the control", "")
            no_room = isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate" in raised.message
            raise GiveUpError(GaveUp(raised.message, raised.detail or "", kernel and not no_room)) from None
        finally:
            gc.enable()
        self._link.enter(None, None)


def _sized_profile(op: Op, heat: Heat) -> Profile:
    supports = heat.job.kernel.supports
    plainest, sizes = selected_profiles(op, supports)[0], dict(op.bench_sizes.get(heat.size, {}))
    if sizes and heat.job.cell.device != "cpu":
        sizes[next(iter(sizes))] *= _ACCELERATOR_BATCHES
    return fit_profile(op, Profile(heat.size, **plainest.settings | sizes), supports)[0]


def _call_reference(reference: Any, profile: Profile, **tensors: torch.Tensor) -> Any:
    return reference(profile, **tensors)
