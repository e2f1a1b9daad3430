"""A warm group of ranks, and the supervision of one request to it."""

import selectors
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from conformance.matrix.axes import processes
from conformance.workers.cluster import Agent, Cluster
from conformance.workers.handle import Handle, WorkerHandle
from conformance.workers.launcher import Env
from conformance.workers.messages import (
    DeviceLost,
    Done,
    Gather,
    GaveUp,
    ProfileReport,
    Seat,
    Stage,
    Start,
    StoreAddress,
    SuiteFault,
)
from conformance.workers.remote import RemoteHandle

SUITE_TIMEOUT = 1800.0  # for the suite's own share of a cell
_START_TIMEOUT = 300.0
_GRACE = 10.0  # how long the other ranks may stay in a kernel that one rank has raised in
_LONGEST_WAIT = 0.1  # between looks at what a kernel is doing, and how much it has printed


@dataclass(frozen=True)
class Mishap:
    """Why a request did not finish. The group is unusable afterwards."""

    status: Literal["fail", "crash", "timeout", "error"]
    message: str
    detail: str
    rank: int
    profile: str | None
    bad_input: bool = False
    recipe: Mapping[str, Any] | None = None


@dataclass
class Outcome:
    reports: list[ProfileReport] = field(default_factory=list)
    answer: Any = None
    mishap: Mishap | None = None
    files: dict[str, str] = field(default_factory=dict)
    bloated: bool = False


@dataclass(frozen=True)
class Site:
    """Where groups can be started."""

    servers: Mapping[Env, str]
    scratch: Path
    cluster: Cluster | None = None


class Group:
    def __init__(self, site: Site, env: Env, device: str = "cpu", world_size: int = 1) -> None:
        name, count = uuid.uuid4().hex, processes(device, world_size)
        rendezvous: str | StoreAddress | None = str(site.scratch / name) if count > 1 else None
        seats: Sequence[tuple[Agent | None, Seat]] = [(None, Seat(r, world_size, r, count)) for r in range(count)]
        if site.cluster and count > 1:
            seats, rendezvous = site.cluster.seats(count), site.cluster.rendezvous(name)
        self.workers: list[Handle] = []
        for agent, seat in seats:
            own = f"{name}-{seat.rank}"
            worker = RemoteHandle(agent, env, own) if agent else WorkerHandle(site.servers[env], site.scratch / own)
            files = (str(worker.output), str(worker.stacks), str(worker.signboard) if worker.signboard else None)
            worker.send(Start(seat, device, rendezvous, *files))
            self.workers.append(worker)
        self._failed_start = Supervision(self.workers, _START_TIMEOUT, _START_TIMEOUT).finish().mishap

    @property
    def alive(self) -> bool:
        return not any(worker.exit_line.poll() for worker in self.workers)

    def request(self, message: object, kernel_timeout: float, suite_timeout: float = SUITE_TIMEOUT) -> Outcome:
        if self._failed_start:
            return Outcome(mishap=self._failed_start)
        for worker in self.workers:
            worker.forget_output()
            worker.send(message)
        return Supervision(self.workers, kernel_timeout, suite_timeout).finish()

    def close(self) -> None:
        for worker in self.workers:
            worker.close()


class Supervision:
    """Listens to every rank until all are done or one of them dies, hangs or is left waiting."""

    def __init__(self, workers: list[Handle], kernel_timeout: float, suite_timeout: float) -> None:
        self.workers = workers
        self.outcome = Outcome()
        self.stages = [Stage(None, None)] * len(workers)
        self.done: set[int] = set()
        self.gathered: dict[int, Gather] = {}
        # Two clocks, so that a slow reference never times a kernel out.
        self.limits = {"kernel": kernel_timeout, "suite": suite_timeout}
        self.spent = {"kernel": 0.0, "suite": 0.0}
        self.grace_left = _GRACE
        self.last_look = time.monotonic()

    def finish(self) -> Outcome:
        with selectors.PollSelector() as ends:
            for rank, worker in enumerate(self.workers):
                for end in {worker.line, worker.exit_line}:
                    ends.register(end, selectors.EVENT_READ, rank)
            while len(self.done) < len(self.workers) and self.outcome.mishap is None:
                self.outcome.mishap = self._step(ends)
        return self.outcome

    def _step(self, ends: selectors.BaseSelector) -> Mishap | None:
        ready = {(key.data, key.fileobj) for key, _ in ends.select(_LONGEST_WAIT)}
        now = time.monotonic()
        for rank in sorted({rank for rank, _ in ready}):
            if mishap := self._hear(rank, (rank, self.workers[rank].line) in ready):
                return mishap
        return self._keep_time(now) if now >= self.last_look + _LONGEST_WAIT else None

    def _keep_time(self, now: float) -> Mishap | None:
        """Charge the time since the last look to whatever is running now."""
        for worker in self.workers:
            worker.limit_output()
        self._read_stages()
        in_kernel = [rank for rank, stage in enumerate(self.stages) if stage.activity]
        troubled = [rank for rank, gather in self.gathered.items() if gather.trouble] if in_kernel else []
        clock = "kernel" if in_kernel else "suite"
        self.spent[clock] += now - self.last_look
        self.grace_left -= now - self.last_look if troubled else 0
        self.last_look = now
        overdue = self.spent[clock] >= self.limits[clock]
        if troubled and (overdue or self.grace_left <= 0):
            message = f"{self.gathered[troubled[0]].trouble}; that left rank {in_kernel[0]} waiting"
            return Mishap("fail", message, self._stacks(in_kernel), troubled[0], self.stages[troubled[0]].profile)
        if overdue:
            ranks = in_kernel or list(range(len(self.workers)))
            return self._lost(
                "timeout", ranks[0], f"was still running after {self.limits[clock]:g} s", self._stacks(ranks)
            )
        return None

    def _read_stages(self) -> None:
        self.stages = [worker.shown_stage() or stage for worker, stage in zip(self.workers, self.stages, strict=True)]

    def _hear(self, rank: int, spoke: bool) -> Mishap | None:
        worker = self.workers[rank]
        try:
            message = worker.line.recv() if spoke or worker.line.poll() else None
        except (EOFError, OSError):
            message = None
        if message is None or isinstance(message, SuiteFault | DeviceLost):
            self._read_stages()
        if message is None:
            return self._lost("crash", rank, worker.cause_of_death(), worker.last_words())
        if isinstance(message, SuiteFault):
            return Mishap("error", message.message, message.detail, rank, self.stages[rank].profile, message.bad_input)
        if isinstance(message, DeviceLost):
            return self._lost("crash", rank, f"left its device unusable ({message.message})", message.detail)
        if isinstance(message, GaveUp):
            return Mishap("fail" if message.kernels_fault else "error", message.message, message.detail, rank, None)
        if isinstance(message, Stage):
            self.stages[rank] = message
        elif isinstance(message, ProfileReport):
            self.outcome.reports.append(message)
        elif isinstance(message, Gather):
            self.gathered[rank] = message
        elif isinstance(message, Done):
            self.outcome.answer = message.answer
            self.outcome.files |= message.files or {}
            self.outcome.bloated |= message.bloated
            self.done.add(rank)
        return self._release_gather(rank)

    def _release_gather(self, rank: int) -> Mishap | None:
        if self.gathered and self.done:
            return Mishap("error", "a check made different calls on different ranks", "", rank, None)
        if len(self.gathered) == len(self.workers):
            payloads = [self.gathered.pop(each).payload for each in range(len(self.workers))]
            self.grace_left = _GRACE
            for worker in self.workers:
                worker.send(payloads)
        return None

    def _lost(self, status: Literal["crash", "timeout"], rank: int, what: str, detail: str) -> Mishap:
        stage = self.stages[rank]
        who = f"rank {rank}" if len(self.workers) > 1 else "the worker"
        if stage.activity:
            return Mishap(
                status, f"{who} {what}, in {stage.activity}", detail, rank, stage.profile, recipe=stage.recipe
            )
        # Memory that a kernel corrupts may bring the process down only after the kernel has returned.
        if status == "crash" and stage.profile:
            return Mishap(status, f"{who} {what}, after the kernel returned", detail, rank, stage.profile)
        return Mishap("error", f"{who} {what}", detail, rank, stage.profile)

    def _stacks(self, ranks: list[int]) -> str:
        for rank in ranks:
            self.workers[rank].dump_stack()
        return "\n".join(f"Rank {rank}:\n{self.workers[rank].last_words()}" for rank in ranks)
