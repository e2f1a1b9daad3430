"""Stock PyTorch under torch.compile, with Inductor. A call runs compiled code or raises."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    def traced(*args: Any, **kwargs: Any) -> Any:
        # fullgraph does not cover every way back to eager: TORCHDYNAMO_DISABLE is one.
        if not torch.compiler.is_compiling():
            raise RuntimeError("torch.compile fell back to eager mode")
        return function(*args, **kwargs)

    # With dynamic shapes, the code that a profile gets would depend on the profiles before it.
    return torch.compile(traced, fullgraph=True, dynamic=False)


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
