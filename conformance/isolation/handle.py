"""One worker, as its supervisor sees it."""

import contextlib
import os
import signal
import socket
import time
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Protocol

from conformance.errors import UsageError
from conformance.isolation.messages import Stage
from conformance.isolation.signboard import Signboard
from conformance.results.failure import Failure

_TAIL = 4000
_MOST_OUTPUT = 2**24  # bytes


class Handle(Protocol):
    line: Connection
    exit_line: Connection  # readable once the worker has ended
    output: Path
    stacks: Path
    signboard: Path | None

    def send(self, message: object) -> None: ...

    def shown_stage(self) -> Stage | None: ...

    def forget_output(self) -> None: ...

    def limit_output(self) -> None: ...

    def cause_of_death(self) -> Failure: ...

    def dump_stack(self) -> None: ...

    def last_words(self) -> str: ...

    def close(self) -> None: ...


class WorkerHandle:
    def __init__(self, server: str, files: Path, far_end: Connection | None = None) -> None:
        """`far_end` is the worker's end of a line to a supervisor elsewhere."""
        self.output, self.stacks = files.with_suffix(".output"), files.with_suffix(".stacks")
        self.signboard: Path | None = files.with_suffix(".stage")
        self._signboard = Signboard.create(files.with_suffix(".stage"))
        self.line: Connection
        self.line, own_far_end = Pipe()
        far_end = far_end or own_far_end
        try:
            with far_end, socket.socket(socket.AF_UNIX) as connection:
                connection.connect(server)
                self.exit_line: Connection = Connection(connection.detach())
                send_handle(self.exit_line, far_end.fileno(), 0)
            self.pid: int = self.exit_line.recv()
        except (OSError, EOFError):
            log = _tail(Path(f"{server}.log")).splitlines() or ["it was killed"]
            raise UsageError(f"the process that imports torch has stopped: {log[-1]}") from None

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # its death shows on exit_line
            self.line.send(message)

    def shown_stage(self) -> Stage | None:
        return self._signboard.read()

    def forget_output(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.truncate(self.output, 0)

    def limit_output(self) -> None:
        """A kernel that prints without end must not fill the disk."""
        with contextlib.suppress(OSError):
            if self.output.stat().st_size > _MOST_OUTPUT:
                self.output.write_text(_tail(self.output), encoding="utf-8")

    def cause_of_death(self) -> Failure:
        try:
            code = self.exit_line.recv() if self.exit_line.poll(5) else None
        except (EOFError, OSError):
            code = None
        name = None
        if code is None:
            remark = "stopped answering"
        elif code >= 0:
            remark = f"exited with status {code}"
        else:
            name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
            remark = f"was killed by {name}" + (" (out of memory?)" if code == -signal.SIGKILL else "")
        return Failure(kind="crash", signal=name, remark=remark, detail=self.last_words())

    def dump_stack(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGUSR1)
        deadline, previous = time.monotonic() + 2, ""
        while time.monotonic() < deadline and not (previous and previous == _tail(self.stacks)):
            previous = _tail(self.stacks)
            time.sleep(0.05)

    def last_words(self) -> str:
        """Its Python stack, less the suite's frames, and the end of what it printed."""
        ours = str(Path(__file__).parents[1])
        dump = self.stacks.read_text(errors="replace") if self.stacks.exists() else ""
        stack = [line for line in dump.splitlines() if ours not in line and '"<string>"' not in line]
        stack = [line for line in stack if line and not line.startswith("Extension modules")]
        output = _tail(self.output).splitlines()
        return "\n".join([*stack[:40], *(["Its output ended:", *output[-20:]] if output else [])])

    def close(self) -> None:
        """The fork server kills a worker whose supervisor hangs up."""
        self.exit_line.close()
        self.line.close()
        self._signboard.close()
        for file in filter(None, (self.output, self.stacks, self.signboard)):
            file.unlink(missing_ok=True)


def _tail(path: Path) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _TAIL))
            return file.read(_TAIL).decode(errors="replace").strip()
    except FileNotFoundError:
        return ""
