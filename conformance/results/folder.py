"""The folder that a command writes its results to. Its results.json is never that of a run before the latest."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from conformance.errors import UsageError
from conformance.results.files import PREVIOUS, RESULTS, read_results, require_writable, write_results
from conformance.results.model import Results


@contextlib.contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Keep other commands out, and set the last complete results aside, where no gate takes them for new ones."""
    require_writable(out)
    try:
        lock = FileLock(out / ".lock").acquire(timeout=0)
    except Timeout:
        raise UsageError(f"--out: another run is writing to {out}; wait for it, or give another folder") from None
    with lock:
        with contextlib.suppress(UsageError):  # there are none to keep
            if read_results(out / RESULTS).complete:
                (out / RESULTS).replace(out / PREVIOUS)
        yield


def retire_results(out: Path) -> None:
    """The first step of a run, since any later one may fail."""
    if (out / RESULTS).exists():
        with claimed(out):
            pass


def publish(results: Results, out: Path, lines: Iterable[str] | None = None) -> None:
    write_results(results, out / RESULTS, lines)
    if results.complete:
        (out / PREVIOUS).unlink(missing_ok=True)
