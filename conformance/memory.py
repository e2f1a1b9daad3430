"""Keeping a run within the machine's memory."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

import psutil
from filelock import FileLock

BYTES_PER_RANK = 2**29  # what the largest built-in profile and its reference add to a forked worker
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def total() -> int:
    limits = [psutil.virtual_memory().total]
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return int(min(limits))


def alone() -> FileLock:
    """Held by the one process of this user's that may take half of the memory."""
    return FileLock(Path(tempfile.gettempdir(), f"amp-conformance-{os.getuid()}.lock"))


def most_ranks() -> int:
    return max(2, total() // BYTES_PER_RANK)


def is_bloated() -> bool:
    """Whether this worker holds so much that the next cell might be blamed for it."""
    return _resident(None) > total() / 8


def worker_to_kill(pids: Iterable[int]) -> int | None:
    """The one to kill before memory runs out, since the system might then kill others with it."""
    resident = {pid: _resident(pid) for pid in pids}
    largest = max(resident, key=resident.__getitem__, default=None)
    if largest is None or resident[largest] < total() / 4:
        return None
    left = min(psutil.virtual_memory().available, total() - resident[largest])
    return largest if left < total() / 10 else None


def volunteer_for_oom_killer() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _resident(pid: int | None) -> int:
    with contextlib.suppress(psutil.Error):
        return int(psutil.Process(pid).memory_info().rss)
    return 0
