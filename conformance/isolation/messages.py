"""What a supervisor and its workers say to each other. Nothing here needs torch to unpickle."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from conformance.results.failure import Failure
from conformance.spec.cell import Seat

Ending = Literal["fail", "crash", "timeout", "error"]


@dataclass(frozen=True)
class StoreAddress:
    host: str
    port: int
    prefix: str
    loopback: bool


@dataclass(frozen=True)
class Start:
    seat: Seat
    rendezvous: str | StoreAddress | None  # a file that the ranks share, or torchrun's store; None for a lone process
    folder: str | None  # the user's folder on the worker's machine, if that is not the supervisor's
    output: str  # where its stdout and stderr go
    stacks: str  # where its stack goes on a fatal signal or on request
    signboard: str | None  # where it shows its stage; without one, it sends each


@dataclass(frozen=True)
class Request:
    """Call `package.module:function` in each worker. What a generator yields reaches the supervisor as it comes."""

    handler: str
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Stage:
    activity: str | None = None  # what the user's code is doing; None while the suite is at work
    blame: Mapping[str, Any] = field(default_factory=dict)  # fields for the failure, if it dies here


@dataclass(frozen=True)
class Gather:
    payload: bytes
    breakdown: Failure | None  # what has just gone wrong on this rank


@dataclass(frozen=True)
class Item:
    value: Any


@dataclass(frozen=True)
class Done:
    answer: Any = None
    spent: bool = False  # the worker must get no further request


@dataclass(frozen=True)
class Mishap:
    """Why a request did not finish. The group is unusable afterwards."""

    status: Ending
    failure: Failure
    bad_input: bool = False


class MishapError(Exception):
    """Raised by a handler, with a Mishap. The ranks may be anywhere, so the supervisor ends them all."""
