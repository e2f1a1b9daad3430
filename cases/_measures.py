"""The sizes of a model's call of a stock op, for the `starts_at` of known issues. Each takes the call's arguments."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Measures = Mapping[str, float]
_HIDDEN = -1e4  # the mildest fill in use
_LANES = 16  # of the widest vector register, in fp32


def _offset(rows: Tensor) -> float:
    """How many standard deviations a typical row's mean is from zero."""
    if not rows.numel():
        return 0
    deviation, mean = torch.std_mean(rows.float(), -1, correction=0)
    return (mean / deviation).nan_to_num(0, 0, 0).square().mean().sqrt().item()


def _layer_norm(input: Tensor, normalized_shape: Sequence[int], weight: Any = None, *_: Any, **__: Any) -> Measures:
    rows = input.flatten(-torch.tensor(normalized_shape).numel())
    is_learned = weight is not None and weight.requires_grad
    return {"rows": math.prod(rows.shape[:-1]) * is_learned, "offset": _offset(rows)}


def _group_norm(input: Tensor, num_groups: int, *_: Any, **__: Any) -> Measures:
    return {"offset": _offset(input.unflatten(1, (num_groups, -1)).flatten(2))}


def _batch_norm(input: Tensor, *rest: Any, training: bool = False, **__: Any) -> Measures:
    training = rest[4] if len(rest) > 4 else training  # torch.batch_norm gets it by position
    return {"offset": _offset(input.transpose(0, 1).flatten(1)) if training else 0}


def _recurrent(input: Tensor, state: Any, *rest: Any) -> Measures:
    is_packed = isinstance(state, Tensor) and not state.is_floating_point()  # `state` is then the batch's sizes
    return {"steps": len(state) if is_packed else input.shape[bool(rest[-1])]}


def _attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *_: Any, **__: Any) -> Measures:
    most = torch.zeros(1) if attn_mask is None or not attn_mask.numel() else attn_mask.amax(-1).float()
    empty = most == 0 if attn_mask is not None and attn_mask.dtype == torch.bool else most.isneginf()
    return {
        "queries": query.shape[-2],
        "keys": key.shape[-2],
        "shared_heads": query.shape[-3] // max(1, key.shape[-3]) if min(query.dim(), key.dim()) > 2 else 1,
        "empty_rows": int(empty.sum()),
        "masked_rows": int((most.isfinite() & (most <= _HIDDEN)).sum()),
        "nan_queries": int(query.isnan().any(-1).sum()) if key.shape[-2] < _LANES else 0,
    }


def _log_softmax(input: Tensor, dim: int | None = None, *_: Any, **__: Any) -> Measures:
    return {"classes": input.shape[-1 if dim is None else dim] if input.dim() else 1}


def _cross_entropy(input: Tensor, *_: Any, **__: Any) -> Measures:
    classes = input.shape[min(1, input.dim() - 1)]
    return {"classes": classes, "rows": input.numel() // max(1, classes)}


def _mse_loss(input: Tensor, target: Tensor, *_: Any, **__: Any) -> Measures:
    differences = (input.float() - target.float()).abs().nan_to_num(0, 0, 0)
    return {"elements": differences.numel(), "difference": differences.max().item() if differences.numel() else 0}


def _embedding(*args: Any, **kwargs: Any) -> Measures:
    """torch.embedding takes the weight first, and the functional form the indices."""
    indices = next(each for each in (*args, *kwargs.values()) if not each.is_floating_point())
    padding = kwargs.get("padding_idx")
    counted = indices if padding is None else indices[indices != padding]
    return {"repeats": int(counted.unique(return_counts=True)[1].max()) if counted.numel() else 0}


MEASURES: dict[str, Callable[..., Measures]] = {
    "attention": _attention,
    "batch_norm": _batch_norm,
    "cross_entropy": _cross_entropy,
    "embedding": _embedding,
    "group_norm": _group_norm,
    "gru": _recurrent,
    "layer_norm": _layer_norm,
    "log_softmax": _log_softmax,
    "lstm": _recurrent,
    "mse_loss": _mse_loss,
}
