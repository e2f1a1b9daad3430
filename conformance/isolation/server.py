"""The fork server: imports torch once, then forks a worker for each connection.

multiprocessing's own serves one process and one environment. This one serves every xdist worker, and there is one
for each `env`. It sends a client the worker's pid and later its exit code, and kills the worker if the client goes.
Where forking is unsafe it imports nothing, and each worker becomes a new interpreter.
"""

import contextlib
import functools
import gc
import importlib
import os
import select
import shutil
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import recv_handle
from typing import NoReturn

from conformance import memory
from conformance.isolation import lifetime, worker
from conformance.isolation.launcher import interpreter_calling

_MEMORY_WATCH = 0.1  # seconds between looks
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


class Server:
    def __init__(self, listener: socket.socket, serve: Callable[[Connection], None]) -> None:
        self.listener, self._serve = listener, serve
        self.clients: dict[int, Connection] = {}
        self.exits, self.exit_signal = socket.socketpair()
        self.exit_signal.setblocking(False)
        signal.set_wakeup_fd(self.exit_signal.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> None:
        """Return when standard input closes, which it does however the run ends."""
        while True:
            ready = wait([0, self.listener, self.exits, *self.clients.values()], _MEMORY_WATCH)
            if 0 in ready:
                return
            if largest := memory.worker_to_kill(self.clients):
                lifetime.kill_worker(largest)
            for pid in [pid for pid, client in self.clients.items() if client in ready]:
                lifetime.kill_worker(pid)
                self.clients.pop(pid).close()
            if self.exits in ready:
                self.exits.recv(4096)
                self._reap()
            if self.listener in ready:
                with contextlib.suppress(EOFError, ConnectionError):
                    self._fork(Connection(self.listener.accept()[0].detach()))

    def _fork(self, client: Connection) -> None:
        with Connection(recv_handle(client)) as line:
            if (pid := os.fork()) == 0:
                client.close()
                _end_after(functools.partial(self._become_worker, line))
        self.clients[pid] = client
        client.send(pid)

    def _become_worker(self, line: Connection) -> None:
        os.setpgid(0, 0)
        lifetime.die_with_parent()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        for inherited in (self.listener, self.exits, self.exit_signal):
            inherited.close()
        for client in self.clients.values():
            client.close()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._serve(line)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if client := self.clients.pop(ended[0], None):
                    with contextlib.suppress(OSError):
                        os.killpg(ended[0], signal.SIGKILL)  # whatever it left behind
                    with client, contextlib.suppress(OSError):
                        client.send(os.waitstatus_to_exitcode(ended[1]))


def preload(modules: Sequence[str]) -> None:
    # A process that has started CUDA's driver cannot fork one that uses it. With this, asking for CUDA does not.
    # The workers do not get it: it makes each such question slow, and an optimizer asks at every step.
    is_ours = _ASK_NVML not in os.environ
    os.environ.setdefault(_ASK_NVML, "1")
    for module in modules:
        importlib.import_module(module)
    if is_ours:
        del os.environ[_ASK_NVML]


def _spawn(preloaded: Sequence[str], line: Connection) -> NoReturn:
    os.set_inheritable(line.fileno(), True)
    os.execv(sys.executable, interpreter_calling("spawned", [line.fileno(), preloaded], sys.path))


def spawned(line: int, preloaded: Sequence[str]) -> None:
    os.set_inheritable(line, False)
    preload(preloaded)
    _end_after(functools.partial(worker.serve, Connection(line)))


def _end_after(work: Callable[[], None]) -> NoReturn:
    try:
        work()
    except BaseException as error:  # a kernel may call sys.exit, and must not unwind into the server's code
        traceback.print_exc()
        os._exit(error.code & 255 if isinstance(error, SystemExit) and isinstance(error.code, int) else 1)
    finally:
        os._exit(0)


def main(listener: int, scratch: str, preloaded: Sequence[str], spawn: bool) -> NoReturn:
    lifetime.adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        gc.disable()  # importing makes many objects and little garbage
        preload(() if spawn else preloaded)
        gc.freeze()  # or the workers' collections would copy every page that torch's objects lie on
        gc.enable()
        Server(socket.socket(fileno=listener), functools.partial(_spawn, preloaded) if spawn else worker.serve).serve()
    except Exception:
        traceback.print_exc()
    finally:
        lifetime.kill_descendants()
        if select.select([0], [], [], 0)[0]:  # the run is over, and may have been killed before it could clean up
            shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)
