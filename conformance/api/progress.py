"""How far a judgement has got: on a terminal while it runs, and in the exception if it is interrupted."""

import contextlib
import sys
import time
from collections.abc import Callable
from typing import Any

from conformance.checking.link import LocalLink
from conformance.results.record import count

_QUIET_SECONDS, _BETWEEN_LINES = 3.0, 0.2
_LONGEST_LINE = 79


def on_a_terminal(line: str) -> None:
    if sys.stderr and sys.stderr.isatty():
        print(line, end="", file=sys.stderr, flush=True)


class Progress(LocalLink):
    def __init__(self, kernel: str, show: Callable[[str], None] = on_a_terminal) -> None:
        self._kernel, self._show, self._is_shown = kernel, show, False
        self._next_line = time.monotonic() + _QUIET_SECONDS
        self._inputs, self._profile = 0, None

    def enter(self, activity: str | None, **blame: Any) -> None:
        if (profile := blame.get("profile", self._profile)) != self._profile:
            self._inputs, self._profile = self._inputs + 1, profile
        if time.monotonic() >= self._next_line:
            self._next_line, self._is_shown = time.monotonic() + _BETWEEN_LINES, True
            self._write(f"judging {self}")

    def __str__(self) -> str:
        return f'{self._kernel}: {count(max(0, self._inputs - 1), "input")} done, now on "{self._profile}"'

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._is_shown:
            self._write("")
        if isinstance(error, KeyboardInterrupt):
            error.args = (f"while judging {self}. A lower effort, or skip, makes it shorter",)

    def _write(self, text: str) -> None:
        """The cursor goes back, so that what the line already holds stays."""
        with contextlib.suppress(OSError):
            self._show(f"\0337\033[K\033[?7l{text[:_LONGEST_LINE]}\033[?7h\0338")
