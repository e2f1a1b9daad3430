"""The CPU, and the base of the other devices."""

import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import accumulate
from typing import Any

import numpy
import torch
from torch import Tensor

from conformance.workers.messages import Seat

Elsewhere = Callable[[], AbstractContextManager[object]]


class Device:
    def __init__(self, kind: str, seat: Seat) -> None:
        self.kind, self.seat = kind, seat

    @property
    def rank(self) -> int:
        return self.seat.rank

    def absence(self, world_size: int) -> str | None:
        """Why cells of this world size cannot run here, if they cannot."""
        if world_size > 1 and not (torch.distributed.is_available() and torch.distributed.is_gloo_available()):
            return "this build of torch has no gloo"
        return None

    def most_processes(self) -> int | None:
        """How many workers the device has room for, if it sets a limit."""
        return None

    def activate(self) -> torch.device:
        return torch.device("cpu")

    def backend(self) -> str:
        return "gloo"

    def distribute(self, tensor: Tensor) -> None:
        """Spread an input over the devices that this one process drives."""

    def synchronize(self) -> None:
        """Wait for queued work, so that its errors are charged to the call that queued it."""

    @contextmanager
    def watch_memory(self, report: Callable[[int], None]) -> Iterator[None]:
        """Report the most bytes that the tensors made inside held at once, if the device tells."""
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
            yield
        assert profile.kineto_results is not None
        events: list[Any] = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        report(max(accumulate((e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())), initial=0)))

    def lasting_error(self) -> str | None:
        """After an exception: the error that every later call in this process would get, if there is one."""
        return None

    def seed(self, seed: int) -> None:
        random.seed(seed)
        numpy.random.seed(seed)
        # torch.manual_seed takes a millisecond, to note a stack for each kind of device that has not started.
        (torch.default_generator if self.kind == "cpu" else torch).manual_seed(seed)

    def side_stream(self) -> Elsewhere | None:
        """Makes a stream current that is not the default one, and that is still busy with earlier work."""
        return None

    def other_device(self) -> Elsewhere | None:
        """Makes a device current that is not this rank's."""
        return None

    def take_notes(self) -> list[str]:
        """How the work since the last call was carried out, where a reader would not assume it."""
        return []
