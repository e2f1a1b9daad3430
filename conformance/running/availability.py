"""Which cells will not run on this machine, and why."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from conformance.errors import UsageError
from conformance.isolation.group import Group, Site
from conformance.isolation.launcher import Env, Launcher
from conformance.isolation.messages import Request
from conformance.matrix import expand
from conformance.matrix.kernel import Kernel, OpSummary
from conformance.results.failure import Failure
from conformance.results.model import Verdict
from conformance.running.jobs import group_plan
from conformance.spec.cell import Cell, Source


@dataclass(frozen=True)
class DeviceSummary:
    absences: dict[int, str | None]  # by world size: why it cannot run
    capabilities: dict[int, int | None]  # by world size, for those that can
    room: int | None  # for so many processes


class Surveyor:
    """Asks each question in a worker of its own, since importing a user's module can do anything."""

    def __init__(self, launcher: Launcher, timeout: float) -> None:
        self._launcher, self._timeout = launcher, timeout

    def ask(self, place: str, question: str, *arguments: object, env: Env = ()) -> Any:
        """`question` names a function of `survey`, or is another's `module:name`."""
        site = Site({env: self._launcher.address(env)}, self._launcher.scratch)
        with contextlib.closing(Group(site, group_plan(env))) as group:
            request = Request(question if ":" in question else f"conformance.running.survey:{question}", arguments)
            outcome = group.request(request, self._timeout, self._timeout)
        if outcome.mishap is None:
            return outcome.answer
        failure = outcome.mishap.failure
        if outcome.mishap.bad_input:
            raise UsageError(failure.message)
        raise UsageError(f"{place}: while loading it, {failure.message}\n{failure.detail}")


class Availability:
    def __init__(
        self, surveyor: Surveyor, kernels: Sequence[Kernel], sources: Mapping[str, Source], world_sizes: Sequence[int]
    ) -> None:
        self._ask, self._sources, self._world_sizes = surveyor.ask, sources, world_sizes
        missing = self._ask("requires", "missing_packages", kernels)
        self._missing = {(kernel.op, kernel.name): why for kernel, why in zip(kernels, missing, strict=True)}
        self._devices: dict[tuple[Env, str], DeviceSummary] = {}
        self._load_failures: dict[tuple[str, str], str | UsageError | None] = {}
        self.rooms: dict[str, int] = {}  # how many processes fit on each device that sets a limit

    def settle(self, cell: Cell, kernel: Kernel, op: OpSummary) -> Verdict | None:
        """The verdict of a cell that will not run."""

        def unsupported(axis: str) -> Verdict:
            return Verdict(status="unsupported", reason=f"its supports rules out {ruled_out[axis]}", ruled_out=axis)

        ruled_out = expand.ruled_out(cell, kernel)
        if absence := self._missing[cell.op, cell.kernel]:
            return Verdict(status="not_run", reason=absence)
        if "device" in ruled_out:
            return unsupported("device")
        declared = next((rule.reason for rule in kernel.not_run if rule.selects(cell)), None)
        if absence := declared or self._device(cell.device, kernel.env).absences[cell.world_size]:
            return Verdict(status="not_run", reason=absence)
        sm = self._device(cell.device, kernel.env).capabilities[cell.world_size]
        if ruled_out := expand.ruled_out(cell, kernel, sm):
            return unsupported(next(iter(ruled_out)))
        if set(op.profiles) <= set(kernel.limits_on(cell.device).skip_profiles):
            return Verdict(status="unsupported", reason="its supports skips every profile")
        # Asked last: a kernel for a device that is absent often cannot even be imported.
        try:
            absence = self._load_failure(kernel)
        except UsageError as error:
            if not kernel.is_a_candidate:
                raise
            failure = Failure(kind="not_a_drop_in", remark=str(error), severity="everyday")
            (verdict := Verdict(status="fail", severity="everyday")).add_failure("runs", failure)
            return verdict
        return Verdict(status="not_run", reason=absence) if absence else None

    def _device(self, kind: str, env: Env) -> DeviceSummary:
        if (env, kind) not in self._devices:
            self._devices[env, kind] = self._ask(f"device {kind}", "survey_device", kind, self._world_sizes, env=env)
            if (room := self._devices[env, kind].room) is not None:
                self.rooms[kind] = room
        return self._devices[env, kind]

    def _load_failure(self, kernel: Kernel) -> str | None:
        if (key := (kernel.op, kernel.name)) not in self._load_failures:
            op = self._sources[kernel.op]
            place = (kernel.source or op).place
            try:
                self._load_failures[key] = self._ask(place, "kernel_absence", kernel, op, env=kernel.env)
            except UsageError as error:
                self._load_failures[key] = error
        if isinstance(found := self._load_failures[key], UsageError):
            raise found
        return found
