"""Starting and stopping a run's fork servers."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from conformance.errors import UsageError

Env = tuple[tuple[str, str], ...]

# A forked child cannot use Metal or other system frameworks that its parent has started, as loading torch may.
SPAWN = sys.platform == "darwin"
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# glibc would hand each large tensor's pages back to the system, and fault them in again for the next.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
# A worker has a rank of its own, or none.
_OF_TORCHRUN = ("TORCHELASTIC_", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_LONGEST_SOCKET_FOLDER = 60  # a Unix socket's whole path must fit in about 100 bytes


def interpreter_calling(function: str, arguments: Sequence[object], search_path: Sequence[str]) -> list[str]:
    """The command line of a new Python that calls a function of `server`."""
    code = (
        "import sys; sys.path[:] = sys.argv[2:]; del sys.argv[2:]; import json;"
        f"from conformance.isolation.server import {function}; {function}(*json.loads(sys.argv[1]))"
    )
    return [sys.executable, "-u", "-c", code, json.dumps(arguments), *search_path]


class Launcher:
    """Owns the run's scratch folder and one fork server for each distinct `env`."""

    def __init__(self, preloaded: Sequence[str]) -> None:
        """The servers import `preloaded` once, for all their workers."""
        self._preloaded = list(preloaded)
        if not hasattr(os, "fork"):
            raise UsageError("running kernels needs Linux or macOS; on Windows, use WSL")
        too_long = len(os.fsencode(tempfile.gettempdir())) > _LONGEST_SOCKET_FOLDER
        self.scratch = Path(tempfile.mkdtemp(prefix="conformance-", dir="/tmp" if too_long else None))
        self.addresses: dict[Env, str] = {}
        self._servers: list[subprocess.Popen[bytes]] = []

    def address(self, env: Env = ()) -> str:
        """Where the server for `env` listens. It can be connected to at once, and answers when torch is loaded."""
        if env not in self.addresses:
            self.addresses[env] = str(self.scratch / f"server-{len(self.addresses)}")
            self._servers.append(self._start(self.addresses[env], dict(env)))
        return self.addresses[env]

    def close(self) -> None:
        for server in self._servers:
            server.terminate()
        for server in self._servers:
            server.communicate()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _start(self, address: str, env: dict[str, str]) -> "subprocess.Popen[bytes]":
        search_path = [*filter(None, env.get("PYTHONPATH", "").split(os.pathsep)), *sys.path]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_OF_TORCHRUN)}
        with socket.socket(socket.AF_UNIX) as listener, Path(f"{address}.log").open("wb") as log:
            listener.bind(address)
            listener.listen(128)
            arguments = [listener.fileno(), str(self.scratch), self._preloaded, SPAWN]
            return subprocess.Popen(
                interpreter_calling("main", arguments, search_path),
                env={**inherited, **_ONE_THREAD, **_KEEP_FREED_MEMORY, "PYTHONHASHSEED": "0", **env},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # it must survive a signal to the run's process group, to clean up after it
            )
