"""Where the oracle works, and in what pieces."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

HOST = torch.device("cpu")
_WORTH_THREADS = 2**18  # elements
_PIECE_ON_HOST = 2**17  # elements, which then stay in the processor's cache
_PIECE_ON_DEVICE = 2**24


class NeedsHostError(Exception):
    """The work did not finish on an accelerator. It is for the CPU to say whether the reference is at fault."""


@dataclass(frozen=True)
class Place:
    device: torch.device = HOST
    cores: int = 1

    @property
    def is_host(self) -> bool:
        return self.device.type == "cpu"

    @contextlib.contextmanager
    def on_all_cores(self, elements: int) -> Iterator[None]:
        """Only for work that is exact or in fp64, since the number of threads changes the rounding."""
        before = torch.get_num_threads()
        with contextlib.ExitStack() as undo:
            if elements >= _WORTH_THREADS and before != self.cores:
                torch.set_num_threads(self.cores)
                undo.callback(torch.set_num_threads, before)
            yield

    @contextlib.contextmanager
    def or_the_host(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.is_host:
                raise
            raise NeedsHostError(f"{type(error).__name__}: {error}") from error


def holds_fp64(device: torch.device) -> bool:
    if device.type == "xla":  # it would compile each operator of the reference apart, and a TPU emulates fp64
        return False
    with contextlib.suppress(TypeError, RuntimeError):
        return bool(torch.ones(2, dtype=torch.float64, device=device).add(2.0**-40).sum() > 2)
    return False


def spans(tensor: Tensor, multiple: int = 1) -> list[slice]:
    """Of its flat elements, so that what is worked out from each takes little memory."""
    step = max(1, (_PIECE_ON_HOST if tensor.is_cpu else _PIECE_ON_DEVICE) // multiple) * multiple
    return [slice(start, min(start + step, tensor.numel())) for start in range(0, tensor.numel(), step)]


def pieces(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """The same span of each in turn."""
    flat = [each.reshape(-1) for each in tensors]
    return ([each[span] for each in flat] for span in spans(tensors[0]))
