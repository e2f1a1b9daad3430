"""What an exception from a kernel means: a bug, or a refusal."""

import dis
import re
import traceback
from dataclasses import dataclass

import torch

from conformance.judging.loading import users_frames

# No kernel raises these on purpose to turn an input down.
_ACCIDENTS = (NameError, AttributeError, ImportError, IndexError, ArithmeticError, MemoryError, torch.OutOfMemoryError)
_DTYPE_WORDS = re.compile(r"\b(d|data ?|scalar ?)?types?\b|half|float|[bf][fp]16|fp32|precision", re.IGNORECASE)
_LONGEST_MESSAGE = 500
_MOST_FRAMES = 8


@dataclass(frozen=True)
class Raised:
    phase: str
    message: str
    detail: str | None = None
    deliberate: bool = False
    may_refuse_dtypes: bool = False  # the kernel's own raise or assert, or an error that speaks of dtypes

    @classmethod
    def of(cls, error: Exception, phase: str, description: str) -> "Raised":
        text = error_text(error)
        # With no frame of the kernel's, it was the call itself that failed, so that is what to show.
        frames = users_frames(error) or traceback.extract_tb(error.__traceback__)[-1:]
        detail = "\n".join(f"{f.filename}:{f.lineno} in {f.name}\n    {f.line}" for f in frames[-_MOST_FRAMES:])
        deliberate = not isinstance(error, _ACCIDENTS)
        about_dtypes = deliberate and (_from_a_raise_statement(error) or bool(_DTYPE_WORDS.search(str(error))))
        return cls(
            phase, " ".join(filter(None, [phase, description, "raised", text])), detail, deliberate, about_dtypes
        )


def error_text(error: Exception) -> str:
    """Short, and fit to be written as UTF-8."""
    text = f"{type(error).__name__}: {str(error).strip()}"
    return text[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()


def _from_a_raise_statement(error: Exception) -> bool:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
