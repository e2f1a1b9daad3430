"""Where a worker shows what it is doing, since a message for each change would keep waking the supervisor."""

import contextlib
import mmap
import pickle
import struct
import zlib
from pathlib import Path

from conformance.errors import WriteError
from conformance.isolation.messages import Stage

_SIZE = 2**14
_HEADER = struct.Struct("II")  # the length and the checksum


class Signboard:
    """A file that both sides map. It outlasts the worker, so it also says where one died."""

    def __init__(self, path: Path) -> None:
        with path.open("r+b") as file:
            self._memory = mmap.mmap(file.fileno(), _SIZE)

    @classmethod
    def create(cls, path: Path) -> "Signboard":
        try:
            path.write_bytes(bytes(_SIZE))  # on a full disk, a sparse file would fail later, with SIGBUS
        except OSError as error:
            raise WriteError(f"cannot write {path}: {error.strerror}") from None
        return cls(path)

    def show(self, stage: Stage) -> None:
        content = pickle.dumps(stage)
        self._memory[: _HEADER.size + len(content)] = _HEADER.pack(len(content), zlib.crc32(content)) + content

    def read(self) -> Stage | None:
        """None if it is blank, or is being written."""
        length, checksum = _HEADER.unpack_from(self._memory)
        content = self._memory[_HEADER.size : _HEADER.size + length]
        stage: Stage | None = pickle.loads(content) if length and zlib.crc32(content) == checksum else None
        return stage

    def close(self) -> None:
        with contextlib.suppress(ValueError):
            self._memory.close()
