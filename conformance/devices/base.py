"""What every device offers, with the answers that most give."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from conformance.spec.cell import Seat
from conformance.torch_state import seed_generators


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

    def compute_capability(self, world_size: int) -> int | None:
        """The lowest among the CUDA devices that so many ranks use, as in 75 for 7.5."""
        return None

    def activate(self) -> torch.device:
        raise NotImplementedError

    def backend(self) -> str:
        return "gloo"

    def distribute(self, tensor: Tensor) -> None:
        """Spread an input over the devices that this one process drives."""

    def synchronize(self) -> None:
        """Wait for queued work, so that its errors are charged to the call that queued it."""

    @contextmanager
    def watch_memory(self, report: Callable[[int], None]) -> Iterator[None]:
        """Report the most bytes that the tensors made inside held at once, if the device tells."""
        yield

    def lasting_error(self) -> str | None:
        """After an exception: the error that every later call in this process would get, if there is one."""
        return None

    def seed(self, seed: int) -> None:
        seed_generators(seed, [self.activate()])

    @property
    def has_side_stream(self) -> bool:
        """Whether a stream other than the default one can be kept busy for a set time."""
        return False

    @property
    def has_neighbour(self) -> bool:
        """Whether another device of its kind can be made current."""
        return False

    def notes(self) -> list[str]:
        """How work is carried out here, where a reader would not assume it."""
        return []

    def take_fallbacks(self) -> list[str]:
        """The operators that were left to the CPU since the last call."""
        return []
