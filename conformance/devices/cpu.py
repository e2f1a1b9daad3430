"""The CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate

import torch

from conformance.devices.base import Device


class Cpu(Device):
    def activate(self) -> torch.device:
        return torch.device("cpu")

    @contextmanager
    def watch_memory(self, report: Callable[[int], None]) -> Iterator[None]:
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
            yield
        assert profile.kineto_results is not None
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        report(max(accumulate(changes, initial=0)))
