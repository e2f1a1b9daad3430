"""Stock PyTorch under torch.compile, with Inductor. A call runs compiled code or raises."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

# Each profile and check compiles anew, which passes the default limits within one cell.
_NO_LIMITS = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    def traced(*args: Any, **kwargs: Any) -> Any:
        # fullgraph does not cover every way back to eager: TORCHDYNAMO_DISABLE is one.
        if not torch.compiler.is_compiling():
            raise RuntimeError("torch.compile fell back to eager mode")
        return function(*args, **kwargs)

    # With dynamic shapes, the code that a profile gets would depend on the profiles before it.
    optimised = torch.compile(traced, fullgraph=True, dynamic=False)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._dynamo.config.patch(_NO_LIMITS):
            return optimised(*args, **kwargs)

    return kernel


attention = _compiled(F.scaled_dot_product_attention)
cross_entropy = _compiled(F.cross_entropy)
dropout = _compiled(F.dropout)
layer_norm = _compiled(F.layer_norm)
linear = _compiled(F.linear)
log_softmax = _compiled(F.log_softmax)
mse_loss = _compiled(F.mse_loss)
rms_norm = _compiled(F.rms_norm)


class BatchNorm1d(nn.BatchNorm1d):
    forward = _compiled(nn.BatchNorm1d.forward)


class LSTMCell(nn.LSTMCell):
    forward = _compiled(nn.LSTMCell.forward)
