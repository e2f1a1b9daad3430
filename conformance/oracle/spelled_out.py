"""PyTorch's operators that have no fp64, in terms of those that have. Each raises on what it does not cover."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Any = None, *more: Any, **_: Any) -> Any:
    """With a scale for each tensor or for each row. Those of blocks have a layout that depends on the device."""
    if not all(
        each.numel() == 1 or each.shape == expected
        for each, expected in ((scale_a, (len(a), 1)), (scale_b, b[:1].shape))
    ):
        raise NotImplementedError("scales for blocks")
    if any(map(torch.is_tensor, more)):
        raise NotImplementedError("a scale for the result")
    return a @ b * scale_a * scale_b + (0 if bias is None else bias)


def _scaled_mm_v2(a: Tensor, b: Tensor, *args: Any, **_: Any) -> Any:
    (scale_a,), (scale_b,), bias = args[0], args[3], args[6]
    if any(args[8:9]):
        raise NotImplementedError("other dimensions to sum over")
    return _scaled_mm(a, b, scale_a, scale_b, bias)


def _grouped_mm(a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Any = None, *_: Any, **__: Any) -> Tensor:
    if bias is not None:
        raise NotImplementedError("a bias")
    if offs is None:
        return a @ b
    parts = [slice(*each) for each in itertools.pairwise([0, *offs.tolist()])]
    if a.dim() == b.dim():
        return torch.stack([a[:, part] @ b[part] for part in parts])
    if a.dim() == 3:
        return _grouped_mm(b.mT, a.mT, offs).mT
    products = [a[part] @ matrix for part, matrix in zip(parts, b, strict=True)]
    return torch.cat([*products, a.new_zeros(len(a) - parts[-1].stop, b.shape[-1])])


def _weight_int8pack_mm(input: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return input @ codes.T.to(input.dtype) * scales


SPELLED_OUT: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (_scaled_mm, _scaled_mm_v2, _grouped_mm, _weight_int8pack_mm)},
    # These only set a flag, which the operators behind a dispatch mode would ignore.
    "_conj": torch.conj_physical,
    "_neg_view": torch.neg,
    "_efficientzerotensor": torch.zeros,  # it has no memory that could be rounded
}


def flex_attention(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Any, block_mask: Sequence[Any], scale: float, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """As its higher-order operator, which gives each row's log-sum-exp and maximum in base 2."""
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = query.float() @ key.float().mT * scale
    places = [torch.arange(length).view(-1, *[1] * (3 - dim)) for dim, length in enumerate(scores.shape)]
    scores = torch.where(block_mask[-1](*places), score_mod(scores, *places), -math.inf)
    sees_nothing = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
    output = (weights @ value.float()).to(query.dtype)
    return output, scores.logsumexp(-1) / math.log(2), scores.detach().amax(-1) / math.log(2)
