"""An exception from a kernel, as a failure."""

import dis
import re
import traceback
from dataclasses import dataclass
from typing import Any

import torch

from conformance.loading import users_frames
from conformance.results.failure import Failure, Raised

# No kernel raises these on purpose to turn an input down.
_ACCIDENTS = (
    NameError,
    AttributeError,
    ImportError,
    IndexError,
    ArithmeticError,
    MemoryError,
    torch.OutOfMemoryError,
    torch.AcceleratorError,
)
# Nor these, in which a GPU's driver says that a launch went wrong. Wrappers pass them on as errors of their own.
_FAILED_LAUNCH = re.compile(
    r"invalid configuration argument|illegal (memory access|instruction)|misaligned address|too many resources"
    r"|launch fail|device-side assert|\b(CUDA|HIP)\b.*invalid argument",
    re.IGNORECASE,
)
_DTYPE_WORDS = re.compile(r"\b(d|data ?|scalar ?)?types?\b|half|float|[bf][fp]16|fp32|precision", re.IGNORECASE)
_NO_HOST_MEMORY = "DefaultCPUAllocator: can't allocate memory"  # PyTorch has no class for it
_LONGEST_MESSAGE = 500
_MOST_FRAMES = 8


@dataclass(frozen=True)
class Breakdown:
    """Why a run stopped early."""

    failure: Failure
    is_clean: bool = False  # the exception is of no kind that points to a bug
    may_refuse_dtypes: bool = False  # the kernel's own raise or assert, or an error that speaks of dtypes
    out_of_memory: bool = False
    module: str = ""  # of the exception's class

    @classmethod
    def of(cls, error: Exception, **fields: Any) -> "Breakdown":
        # With no frame of the kernel's, it was the call itself that failed, so that is what to show.
        frames = users_frames(error) or traceback.extract_tb(error.__traceback__)[-1:]
        detail = "\n".join(f"{f.filename}:{f.lineno} in {f.name}\n    {f.line}" for f in frames[-_MOST_FRAMES:])
        is_clean = not is_an_accident(error)
        about_dtypes = is_clean and (is_from_a_raise_statement(error) or bool(_DTYPE_WORDS.search(str(error))))
        is_out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError) or _NO_HOST_MEMORY in str(error)
        failure = Failure(kind="raised", raised=raised(error), detail=detail, **fields)
        return cls(failure, is_clean, about_dtypes, is_out_of_memory, type(error).__module__)

    @property
    def in_forward(self) -> bool:
        return self.failure.phase == "forward"


def is_an_accident(error: Exception) -> bool:
    return isinstance(error, _ACCIDENTS) or (
        isinstance(error, RuntimeError) and bool(_FAILED_LAUNCH.search(str(error)))
    )


def raised(error: Exception) -> Raised:
    """Short, and fit to be written as UTF-8."""
    text = str(error).strip()[:_LONGEST_MESSAGE]
    return Raised(type=type(error).__name__, text=text.encode(errors="backslashreplace").decode())


def is_from_a_raise_statement(error: Exception) -> bool:
    return last_instruction(error)[1] == "RAISE_VARARGS"


def last_instruction(error: Exception) -> tuple[int, str]:
    """The offset and the name of the one that raised, in the innermost frame."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    before = last.tb_frame.f_code.co_code[: last.tb_lasti + 1 : 2] if last else b""
    names = (dis.opname[each] for each in reversed(before))
    return last.tb_lasti if last else -1, next((each for each in names if each != "CACHE"), "")
