"""Which files a verdict rests on, so that a resumed run can tell whether it still stands."""

import contextlib
import hashlib
import importlib.metadata
import os
import sys
from pathlib import Path
from typing import Any

ABSENT = "absent"
_LARGEST_HASHED = 2**25  # bytes
_STEERING_VARIABLES = (
    *("ATEN_", "CUBLAS_", "CUDA_", "CUDNN_", "DNNL_", "LD_", "MKL_", "NCCL_", "NUMBA_", "NVIDIA_", "ONEDNN_"),
    *("PJRT_", "PYTHONPATH", "PYTORCH_", "TORCH", "TRITON_", "XLA_"),
)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:16]


def signature(name: str) -> str:
    with contextlib.suppress(OSError, ValueError):
        if (path := Path(name)).is_file():
            small = path.stat().st_size <= _LARGEST_HASHED
            return hashlib.sha256(path.read_bytes()).hexdigest()[:16] if small else _stamp(name)
    return ABSENT


def installation() -> str:
    """A digest of all that a worker starts with: the suite, torch, the other packages and their settings."""
    files = {vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")}
    files |= {str(path) for path in Path(__file__).parents[1].rglob("*.py")} | _libraries()
    packages = [getattr(each, "_path", None) for each in importlib.metadata.distributions()]  # names hold versions
    variables = {name: value for name, value in os.environ.items() if name.startswith(_STEERING_VARIABLES)}
    stamps = sorted((name, _stamp(name)) for name in files if isinstance(name, str))
    return digest(stamps, sorted(set(map(str, packages))), sorted(variables.items()))


class FileWatcher:
    """Notes each file that this process goes on to import, load or read, as it is at that moment."""

    def __init__(self, scratch: Path) -> None:
        self._ignored = ("<", "/proc/", "/sys/", "/dev/", f"{scratch}/")
        self._preloaded = _libraries()
        self._read: dict[str, str] = {}
        self._written: set[str] = set()
        sys.addaudithook(self._audit)

    def files(self) -> dict[str, str]:
        for library in _libraries() - self._preloaded:
            self._note(library)
        return {name: found for name, found in self._read.items() if name not in self._written}

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec":
            self._note(getattr(arguments[0], "co_filename", "<"))
        elif event == "open" and isinstance(arguments[0], str | bytes | os.PathLike):
            self._note(os.fsdecode(arguments[0]), written=bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))

    def _note(self, name: str, *, written: bool = False) -> None:
        if name.startswith(self._ignored) or "__pycache__" in name:
            return
        with contextlib.suppress(OSError):
            name = str(Path(name).absolute())
        if written:
            self._written.add(name)
        elif name not in self._read:
            self._read[name] = ABSENT  # reading it for its signature comes back here
            self._read[name] = signature(name)


def _stamp(name: str) -> str:
    with contextlib.suppress(OSError):
        status = Path(name).stat()
        return f"{status.st_size} {status.st_mtime_ns}"
    return ABSENT


def _libraries() -> set[str]:
    with contextlib.suppress(OSError):
        mappings = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
        return {line[line.index("/") :] for line in mappings if " r-xp " in line and "/" in line}
    return set()
