"""What Triton's interpreter lacks to run Liger-Kernel on the CPU. No kernel's code is changed."""

import importlib
import sys
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def fill_gaps() -> None:
    """Call this once, under the interpreter."""
    dyt = vars(importlib.import_module("liger_kernel.ops.dyt"))
    # The interpreter has no libdevice.
    for names in (vars(module) for name, module in sys.modules.items() if name.startswith("liger_kernel.ops.")):
        names.update({name: stand_in for name, stand_in in [("rsqrt", _rsqrt), ("tanh", _tanh)] if name in names})
    # The compiler makes a float argument an fp32 scalar. The interpreter leaves it a float, which has no `to`.
    convert = interpreter._implicit_cvt
    interpreter._implicit_cvt = lambda value: _scalar(value) if isinstance(value, float) else convert(value)
    # DyT asks a GPU to time its block sizes, and for its count of processors.
    for kernel in ("_dyt_fwd_kernel", "_dyt_bwd_kernel"):
        del dyt[kernel].configs[1:]
    dyt.update(infer_device=lambda: "npu", get_npu_core_count=lambda: 2)


def _rsqrt(x: Any) -> Any:
    return tl.rsqrt(x)  # looked up late, since the interpreter replaces it during a launch


def _tanh(x: Any) -> Any:
    return tl.tensor(interpreter.TensorHandle(np.tanh(x.handle.data), x.handle.dtype), x.type)


def _scalar(value: float) -> Any:
    return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
