"""A warm group of ranks, and the supervision of one request to it."""

import selectors
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conformance.isolation.cluster import Agent, Cluster
from conformance.isolation.handle import Handle, WorkerHandle
from conformance.isolation.launcher import Env
from conformance.isolation.messages import Done, Ending, Gather, Item, Mishap, Request, Stage, Start, StoreAddress
from conformance.isolation.remote import RemoteHandle
from conformance.results.failure import Failure
from conformance.spec.cell import Seat

SUITE_TIMEOUT = 1800.0  # for the suite's own share of a cell
_START_TIMEOUT = 300.0
_GRACE = 10.0  # how long the other ranks may stay in a kernel that one rank has raised in
_LONGEST_WAIT = 0.1  # between looks at what a kernel is doing, and how much it has printed


@dataclass
class Outcome:
    items: list[Any] = field(default_factory=list)  # what the ranks' handlers yielded
    answer: Any = None  # what rank 0's returned
    mishap: Mishap | None = None
    spent: bool = False
    started: bool = True  # if not, the mishap is of the group's set-up, and no worker got the request


@dataclass(frozen=True)
class GroupPlan:
    """Requests with equal plans may share a group."""

    setup: Request  # the first that each worker gets
    env: Env = ()
    processes: int = 1
    world_size: int = 1
    tenant: object = None  # whose code it runs


@dataclass(frozen=True)
class Site:
    """Where groups can be started."""

    servers: Mapping[Env, str]
    scratch: Path
    cluster: Cluster | None = None


class Group:
    def __init__(self, site: Site, plan: GroupPlan) -> None:
        name, count = uuid.uuid4().hex, plan.processes
        rendezvous: str | StoreAddress | None = str(site.scratch / name) if count > 1 else None
        seats: Sequence[tuple[Agent | None, Seat]] = [(None, Seat(r, plan.world_size, r, count)) for r in range(count)]
        if site.cluster and count > 1:
            seats, rendezvous = site.cluster.seats(count), site.cluster.rendezvous(name)
        self.workers: list[Handle] = []
        for agent, seat in seats:
            own, env = f"{name}-{seat.rank}", plan.env
            worker = RemoteHandle(agent, env, own) if agent else WorkerHandle(site.servers[env], site.scratch / own)
            files = (str(worker.output), str(worker.stacks), str(worker.signboard) if worker.signboard else None)
            worker.send(Start(seat, rendezvous, agent.member.folder if agent else None, *files))
            worker.send(plan.setup)
            self.workers.append(worker)
        self._failed_start = Supervision(self.workers, _START_TIMEOUT, _START_TIMEOUT).finish().mishap

    @property
    def alive(self) -> bool:
        return not any(worker.exit_line.poll() for worker in self.workers)

    def request(self, request: Request, kernel_timeout: float, suite_timeout: float = SUITE_TIMEOUT) -> Outcome:
        if self._failed_start:
            return Outcome(mishap=self._failed_start, started=False)
        for worker in self.workers:
            worker.forget_output()
            worker.send(request)
        return Supervision(self.workers, kernel_timeout, suite_timeout).finish()

    def close(self) -> None:
        for worker in self.workers:
            worker.close()


class Supervision:
    """Listens to every rank until all are done or one of them dies, hangs or is left waiting."""

    def __init__(self, workers: list[Handle], kernel_timeout: float, suite_timeout: float) -> None:
        self.workers = workers
        self.outcome = Outcome()
        self.stages = [Stage()] * len(workers)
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
        troubled = [rank for rank, gather in self.gathered.items() if gather.breakdown] if in_kernel else []
        clock = "kernel" if in_kernel else "suite"
        self.spent[clock] += now - self.last_look
        self.grace_left -= now - self.last_look if troubled else 0
        self.last_look = now
        overdue = self.spent[clock] >= self.limits[clock]
        if troubled and (overdue or self.grace_left <= 0):
            breakdown = self.gathered[troubled[0]].breakdown
            assert breakdown is not None
            breakdown.message += f"; that left rank {in_kernel[0]} waiting"
            breakdown.detail = self._stacks(in_kernel)
            return Mishap("fail", breakdown)
        if overdue:
            ranks = in_kernel or list(range(len(self.workers)))
            remark = f"was still running after {self.limits[clock]:g} s"
            return self._lost("timeout", ranks[0], Failure(kind="hang", remark=remark, detail=self._stacks(ranks)))
        return None

    def _read_stages(self) -> None:
        self.stages = [worker.shown_stage() or stage for worker, stage in zip(self.workers, self.stages, strict=True)]

    def _hear(self, rank: int, spoke: bool) -> Mishap | None:
        worker = self.workers[rank]
        try:
            message = worker.line.recv() if spoke or worker.line.poll() else None
        except (EOFError, OSError):
            message = None
        if message is None:
            message = Mishap("crash", worker.cause_of_death())
        if isinstance(message, Mishap):
            self._read_stages()
            if message.status == "crash":
                return self._lost("crash", rank, message.failure)
            message.failure.rank, message.failure.profile = rank, self.stages[rank].blame.get("profile")
            return message
        if isinstance(message, Stage):
            self.stages[rank] = message
        elif isinstance(message, Item):
            self.outcome.items.append(message.value)
        elif isinstance(message, Gather):
            self.gathered[rank] = message
        elif isinstance(message, Done):
            self.outcome.answer = self.outcome.answer if rank else message.answer
            self.outcome.spent |= message.spent
            self.done.add(rank)
        return self._release_gather(rank)

    def _release_gather(self, rank: int) -> Mishap | None:
        if self.gathered and self.done:
            return Mishap("error", Failure(remark="a check made different calls on different ranks", rank=rank))
        if len(self.gathered) == len(self.workers):
            payloads = [self.gathered.pop(each).payload for each in range(len(self.workers))]
            self.grace_left = _GRACE
            for worker in self.workers:
                worker.send(payloads)
        return None

    def _lost(self, status: Ending, rank: int, cause: Failure) -> Mishap:
        """`cause` says what became of the rank. This adds who it was, and what it was doing."""
        stage = self.stages[rank]
        remark = f"{f'rank {rank}' if len(self.workers) > 1 else 'the worker'} {cause.remark}"
        if stage.activity:
            remark += f", in {stage.activity}"
        elif status == "crash" and stage.blame:
            # Memory that a kernel corrupts may bring the process down only after the kernel has returned.
            remark += ", after the kernel returned"
        else:
            status = "error"
        fields = {**stage.blame, "rank": rank, "remark": remark}
        return Mishap(status, Failure(kind=cause.kind, signal=cause.signal, detail=cause.detail, **fields))

    def _stacks(self, ranks: list[int]) -> str:
        for rank in ranks:
            self.workers[rank].dump_stack()
        return "\n".join(f"Rank {rank}:\n{self.workers[rank].last_words()}" for rank in ranks)
