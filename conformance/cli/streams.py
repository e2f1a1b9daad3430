"""Output whose reader may leave early, as `head` does. The command still writes its files and gives its status."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO


class _Stream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._discarding_once_closed():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discarding_once_closed():
            self._stream.flush()

    @contextlib.contextmanager
    def _discarding_once_closed(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Python would try the buffered text again as it exits, and change the status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            if not isinstance(error, BrokenPipeError):
                raise


@contextlib.contextmanager
def forgiving_streams() -> Iterator[None]:
    with contextlib.redirect_stdout(_Stream(sys.stdout)), contextlib.redirect_stderr(_Stream(sys.stderr)):
        yield
