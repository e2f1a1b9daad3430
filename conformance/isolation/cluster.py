"""Workers on several machines, under torchrun.

Rank 0 supervises. Every other rank is an agent: it forks workers on its machine, and hands each a connection to rank 0.
The launcher's store carries rank 0's port and a key, and the rendezvous of each group of workers.
"""

import contextlib
import ipaddress
import os
import secrets
import socket
import time
from collections import Counter
from dataclasses import dataclass, replace
from datetime import timedelta
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from conformance.errors import RankLostError, UsageError
from conformance.isolation.launcher import Env
from conformance.isolation.messages import StoreAddress
from conformance.spec.cell import Seat

JOIN_TIMEOUT = 120.0
_ANSWER_TIMEOUT = 300.0  # an agent's first answer waits for its import of torch
_SILENT_SECONDS = 30  # after which a machine counts as dead


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def supervises() -> bool:
    """Whether this process writes the results."""
    return not under_torchrun() or os.environ["RANK"] == "0"


@dataclass(frozen=True)
class Member:
    rank: int
    machine: int
    local_rank: int
    folder: str  # the matrix's, on that machine
    agreement: dict[str, str]  # what must be the same on every machine

    @classmethod
    def this(cls, folder: str, agreement: dict[str, str]) -> "Member":
        rank, machine, local_rank = (int(os.environ[name]) for name in ("RANK", "GROUP_RANK", "LOCAL_RANK"))
        return cls(rank, machine, local_rank, folder, agreement)


class Meeting:
    """The launcher's store, and authenticated connections to rank 0."""

    def __init__(self) -> None:
        import torch.distributed

        host = os.environ["MASTER_ADDR"]
        prefix = f"conformance/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        self.address = StoreAddress(host, int(os.environ["MASTER_PORT"]), prefix, _is_loopback(host))
        store, _, self.size = next(torch.distributed.rendezvous("env://", timeout=timedelta(seconds=JOIN_TIMEOUT)))
        self._store = torch.distributed.PrefixStore(prefix, store)
        self._store.set_timeout(timedelta(seconds=JOIN_TIMEOUT))

    def listen(self) -> None:
        if self.address.loopback:
            family = socket.AF_INET6 if ":" in self.address.host else socket.AF_INET
            self._listener = socket.create_server((self.address.host, 0), family=family)
        elif socket.has_dualstack_ipv6():
            self._listener = socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
        else:
            self._listener = socket.create_server(("", 0))
        self._key = secrets.token_hex().encode()
        self._store.set("supervisor", f"{self._listener.getsockname()[1]} {self._key.decode()}")

    def accept(self, seconds: float) -> Connection | None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self._listener.settimeout(left)
            with contextlib.suppress(OSError, EOFError, AuthenticationError):
                line = _line(self._listener.accept()[0])
                if line.poll(min(left, 10)):  # a caller that says nothing must not hold up the run
                    answer_challenge(line, self._key)
                    deliver_challenge(line, self._key)
                    return line
        return None

    def find_supervisor(self) -> None:
        port, self._key = self._store.get("supervisor").split()
        self._port = int(port)

    def connect(self) -> Connection:
        line = _line(socket.create_connection((self.address.host, self._port), JOIN_TIMEOUT))
        deliver_challenge(line, self._key)
        answer_challenge(line, self._key)
        return line


class Agent:
    """Another rank, as rank 0 sees it."""

    def __init__(self, member: Member, control: Connection, meeting: Meeting) -> None:
        self.member, self.control, self._meeting = member, control, meeting

    def spawn(self, env: Env, name: str) -> tuple[Connection, Any]:
        self.call("prepare", env)
        self.tell("spawn", env, name)
        if (line := self._meeting.accept(_SILENT_SECONDS)) is None:
            raise self.lost()
        return line, self._answer()

    def call(self, *request: object) -> Any:
        self.tell(*request)
        return self._answer()

    def tell(self, *request: object) -> None:
        with contextlib.suppress(OSError):
            self.control.send(request)

    def lost(self) -> RankLostError:
        return RankLostError(f"rank {self.member.rank}, on node {self.member.machine}, has died or stopped answering")

    def _answer(self) -> Any:
        with contextlib.suppress(OSError, EOFError):
            if self.control.poll(_ANSWER_TIMEOUT):
                return self.control.recv()
        raise self.lost()


class Cluster:
    def __init__(self, own: Member) -> None:
        self.own, self.meeting = own, Meeting()
        self.agents: dict[int, Agent] = {}

    @property
    def machines(self) -> int:
        return len({self.own.machine, *(agent.member.machine for agent in self.agents.values())})

    def gather_agents(self) -> None:
        self.meeting.listen()
        while missing := [rank for rank in range(1, self.meeting.size) if rank not in self.agents]:
            try:
                if (control := self.meeting.accept(JOIN_TIMEOUT)) is None:
                    raise EOFError
                member: Member = control.recv()
            except (OSError, EOFError):
                raise RankLostError(f"rank {', '.join(map(str, missing))} did not join the run") from None
            self.agents[member.rank] = Agent(member, control, self.meeting)
        for member in (agent.member for agent in self.agents.values()):
            for what in (what for what, value in self.own.agreement.items() if member.agreement.get(what) != value):
                raise UsageError(f"rank {member.rank}, on node {member.machine}, has another {what} than rank 0")

    def seats(self, world_size: int) -> list[tuple[Agent | None, Seat]]:
        """A group takes one rank of each machine in turn, so that even a small one spans machines."""
        members = sorted(
            [self.own, *(each.member for each in self.agents.values())], key=lambda m: (m.local_rank, m.rank)
        )
        taken = [members[rank % len(members)] for rank in range(world_size)]
        crowds, seated = Counter(member.machine for member in taken), Counter[int]()
        seats = []
        for rank, member in enumerate(taken):
            seat = Seat(rank, world_size, seated[member.machine], max(crowds.values()), len(crowds))
            seats.append((self.agents.get(member.rank), seat))
            seated[member.machine] += 1
        return seats

    def rendezvous(self, group: str) -> StoreAddress:
        return replace(self.meeting.address, prefix=f"{self.meeting.address.prefix}/{group}")

    def require_everyone(self) -> None:
        """An agent speaks only when asked, so anything to read is the end of its connection."""
        for agent in self.agents.values():
            if agent.control.poll():
                raise agent.lost()

    def dismiss(self, status: int) -> None:
        for agent in self.agents.values():
            agent.tell("exit", status)


def _line(connection: socket.socket) -> Connection:
    connection.setblocking(True)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 5), ("TCP_KEEPINTVL", 5), ("TCP_USER_TIMEOUT", _SILENT_SECONDS * 1000)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Connection(connection.detach())


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
