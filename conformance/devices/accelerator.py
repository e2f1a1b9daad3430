"""CUDA, and any other device that torch.accelerator knows."""

import contextlib
import importlib
import importlib.util
from collections.abc import Callable, Iterator

import torch

from conformance.devices.base import Device
from conformance.torch_compat import keep_stream_busy

_BYTES_PER_PROCESS = 2**31  # a context, the libraries' workspaces and the largest profile
_BUSY_CYCLES = 200_000_000  # about a tenth of a second


class Accelerator(Device):
    def absence(self, world_size: int) -> str | None:
        try:
            self._load_back_end()
            current = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
            if current is None or current.type != self.kind:
                return f"no {self.kind} device is available"
            torch.ones(1, device=self.activate()).add(1).item()
        except Exception as error:
            return f"{self.kind} does not work: {_first_line(error)}"
        if world_size == 1 or self.kind == "cuda":
            return super().absence(world_size)
        if self._own_backend() is None or world_size > torch.accelerator.device_count():
            return f"{self.kind} needs a process group of its own, and a device for each of {world_size} ranks"
        return None

    def most_processes(self) -> int | None:
        module = torch.get_device_module(self.kind)
        if not hasattr(module, "mem_get_info"):
            return None
        free, _ = module.mem_get_info(self.activate())  # every group's rank 0 is on this one
        return int(free // _BYTES_PER_PROCESS)

    def compute_capability(self, world_size: int) -> int | None:
        if self.kind != "cuda" or torch.version.hip:  # ROCm gives its gfx number, which says nothing of NVIDIA's
            return None
        major, minor = min(map(torch.cuda.get_device_capability, range(min(world_size, torch.cuda.device_count()))))
        return 10 * major + minor

    def activate(self) -> torch.device:
        self._load_back_end()
        torch.accelerator.set_device_index(self._index)
        return torch.device(self.kind, self._index)

    def backend(self) -> str:
        # NCCL refuses two ranks on one GPU.
        return "gloo" if self._shared else self._own_backend() or "gloo"

    def synchronize(self) -> None:
        torch.accelerator.synchronize(self._index)

    @contextlib.contextmanager
    def watch_memory(self, report: Callable[[int], None]) -> Iterator[None]:
        module = torch.get_device_module(self.kind)
        if not hasattr(module, "reset_peak_memory_stats"):
            yield
            return
        module.reset_peak_memory_stats()
        before = module.memory_allocated()
        yield
        report(module.max_memory_allocated() - before)

    def lasting_error(self) -> str | None:
        try:
            self.synchronize()
        except RuntimeError as error:
            return _first_line(error)
        return None

    @property
    def has_side_stream(self) -> bool:
        return self.kind == "cuda"

    @property
    def has_neighbour(self) -> bool:
        return torch.accelerator.device_count() > 1

    def notes(self) -> list[str]:
        notes = [] if self.has_neighbour else ["other_device did not run, since it needs two devices"]
        if self.seat.world_size > 1:
            sharing = "ranks share a device" if self._shared else "one device per rank"
            notes.append(f"{sharing}, over {self.backend()}")
        return notes

    @property
    def _index(self) -> int:
        return self.seat.local_rank % torch.accelerator.device_count()

    @property
    def _shared(self) -> bool:
        return self.seat.ranks_per_machine > torch.accelerator.device_count()

    def _own_backend(self) -> str | None:
        name = torch.distributed.Backend.default_device_backend_map.get(self.kind)
        return name if name and name != "gloo" and torch.distributed.is_backend_available(name) else None

    def _load_back_end(self) -> None:
        """An out-of-tree back end that does not load itself is a package named after its device."""
        if not hasattr(torch, self.kind) and importlib.util.find_spec(f"torch_{self.kind}"):
            importlib.import_module(f"torch_{self.kind}")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


@contextlib.contextmanager
def on_a_busy_stream() -> Iterator[None]:
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_stream_busy(_BUSY_CYCLES)
        yield


@contextlib.contextmanager
def on_the_next_device() -> Iterator[None]:
    other = (torch.accelerator.current_device_index() + 1) % torch.accelerator.device_count()
    with torch.accelerator.device_index(other):
        yield
        torch.accelerator.synchronize(other)  # where a kernel with no device guard was launched
