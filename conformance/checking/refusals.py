"""Telling an input that a kernel turns down on purpose from one on which it breaks."""

import re
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from conformance.checking.raised import is_an_accident, is_from_a_raise_statement, last_instruction
from conformance.checking.remedies import REMEDY_FILE
from conformance.checking.variant import Forward, Tensors, Variant
from conformance.loading import is_users, package_of
from conformance.torch_compat import operator_in
from conformance.torch_state import eagerly

# What these raise over a shape, their caller has got wrong.
_TENSOR_LIBRARIES = ("torch", "einops", "numpy")
_COMPILERS = ("torch._dynamo", "torch._inductor")
_ASSERTIONS = ("_check", "_assert")  # torch's functions that stand for an assert statement
# PyTorch's specialised kernels have limits of their own, which are as deliberate as an author's.
_SPECIALISED = re.compile(r"_[a-z]|scaled_|grouped_mm|flex_attention|varlen_attn")
# The same mistakes made in C++ or in TorchScript, where Python does not see the call.
_BROKEN_VIEW = re.compile(
    "is invalid for input of size|must match the size of tensor|view size is not compatible|cannot be multiplied"
    "|operation failed in the TorchScript interpreter"
)


@dataclass
class Traced(Variant):
    """Another run of one whose forward pass raised. It is not compiled, and notes which built-in function raises."""

    of: Variant

    def describe(self) -> str:
        return self.of.describe()

    def lay_out(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return self.of.lay_out(name, tensor)

    def prepare(self, model: nn.Module, inputs: Tensors, leaves: Tensors) -> Forward:
        self.is_refused: bool | None = None  # if it raises
        # A kept frame would keep its locals, such as the guard with which printing a tensor turns vmap off.
        call, callees = self.of.prepare(model, inputs, leaves), dict[tuple[CodeType, int], Any]()

        def note(frame: FrameType, event: str, function: Any) -> None:
            if event == "c_exception":
                callees[frame.f_code, frame.f_lasti] = function

        def forward(tensors: Tensors) -> Mapping[str, Any]:
            profiler = sys.getprofile()
            try:
                with eagerly():
                    sys.setprofile(note if profiler is None else profiler)
                    return call(tensors)
            except Exception as error:
                self.is_refused = _is_refusal(error, callees)
                raise
            finally:
                if profiler is None:
                    sys.setprofile(None)

        return forward


def is_declined_by_a_compiler(error_module: str) -> bool:
    """For an error that does not come when the kernel runs eagerly."""
    return error_module.startswith(_COMPILERS)


def _is_refusal(error: Exception, callees: Mapping[tuple[CodeType, int], Any]) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    by_statement, (at, instruction) = is_from_a_raise_statement(error), last_instruction(error)
    if is_an_accident(error) and not (by_statement and isinstance(error, IndexError | ArithmeticError)):
        return False
    authors = [
        index
        for index, frame in enumerate(frames)
        if (file := frame.f_code.co_filename) != REMEDY_FILE
        and is_users(file)
        and package_of(frame) not in _TENSOR_LIBRARIES
    ]
    if not authors:  # the kernel is PyTorch's own, or its signature lacks an option
        return not isinstance(error, IndexError)
    author, called = frames[authors[-1]], frames[authors[-1] + 1 :]
    if called:
        if (operator := operator_in(called[-1])) is not None:
            namespace, _, name = operator.partition("::")
            return bool(_SPECIALISED.match(name)) if namespace == "aten" else _is_own_check(error)
        name = called[0].f_code.co_name
        if package_of(called[0]) == "torch" and (
            name.startswith(_ASSERTIONS) or (_SPECIALISED.match(name) and not name.endswith("_impl"))
        ):
            return True
        return isinstance(error, torch.jit.Error) or _lacks_an_option(error)
    if by_statement or not author.f_code.co_filename.endswith((".py", ">")):  # a binding may add frames of its own
        return True
    if not instruction.startswith(("CALL", "PRECALL")) or package_of(author) == "triton":  # a launch that failed
        return False
    if (function := callees.get((author.f_code, at))) is None:
        return _lacks_an_option(error) or (isinstance(error, RuntimeError) and _is_own_check(error))
    package = str(function.__module__ or type(function.__self__).__module__).partition(".")[0]
    if package in _TENSOR_LIBRARIES or isinstance(function.__self__, torch.Tensor):
        return bool(_SPECIALISED.match(function.__name__))
    return package not in sys.stdlib_module_names and _is_own_check(error)


def _is_own_check(error: Exception) -> bool:
    """Of an error that comes out of an extension."""
    return not _BROKEN_VIEW.search(str(error))


def _lacks_an_option(error: Exception) -> bool:
    return isinstance(error, TypeError) and "unexpected keyword argument" in str(error)
