"""Kernels for attention over packed sequences, after flash-attention's varlen function."""

import itertools

import torch

from ._steps import Lowered, named_after
from .attention import Attention, Grouped, RoundsOperands
from .registry import faulty, sound


def drop_in(steps):
    def varlen_attention(query, key, value, cu_seqlens_q, cu_seqlens_k, is_causal=False):
        kernel = steps(dropout_p=0.0, is_causal=is_causal, scale=query.shape[-1] ** -0.5, enable_gqa=True)
        return kernel.packed(query, key, value, cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist())

    return named_after(steps, varlen_attention)


class Varlen(Grouped, Attention):
    """Runs an attention kernel on each sequence that has queries."""

    def future(self, queries, keys, device):
        return torch.ones(queries, keys, dtype=torch.bool, device=device).triu(1 + keys - queries)

    def split_keys(self, tensor, lengths):
        return tensor.split(lengths, 1)

    def packed(self, q, k, v, q_lengths, k_lengths):
        keys, values = (self.split_keys(t.transpose(0, 1), k_lengths) for t in (k, v))
        sequences = zip(q.transpose(0, 1).split(q_lengths, 1), keys, values, strict=True)
        return torch.cat([self(*tensors, None).transpose(0, 1) for tensors in sequences if tensors[0].shape[1]])


@sound("varlen_attention")
@drop_in
class RoundsOnce(Varlen):
    """Works in fp32 on the tensors as they came, and rounds once."""


@sound("varlen_attention")
@drop_in
class Flash(Lowered, Varlen, RoundsOperands):
    """Online softmax on operands in the autocast dtype, rounding where flash-attention does."""


@faulty("varlen_attention", "backward")
@drop_in
class BackwardMasksFromFirstKey(Varlen):
    """Backward aligns the causal mask with the first key, which differs only when the lengths do."""

    def backward(self, grad, *saved):
        self.future = Attention().future
        return super().backward(grad, *saved)


@faulty("varlen_attention", "forward")
@drop_in
class FiniteCausalMask(Varlen):
    """Masks with the lowest float, so a query that comes before every key gets the mean of the values."""

    def scores(self, q, k, mask):
        return super().scores(q, k, mask).clamp(min=torch.finfo(q.dtype).min)


@faulty("varlen_attention", "forward")
@drop_in
class EmptySequenceTakesKey(Varlen):
    """Advances by at least one key per sequence, so the sequence after an empty one loses its first key."""

    def split_keys(self, tensor, lengths):
        parts = zip(super().split_keys(tensor, lengths), [1, *lengths], strict=False)
        return [part[:, 1:] if before == 0 and part.shape[1] > 1 else part for part, before in parts]


@faulty("varlen_attention", "forward")
@drop_in
class SixteenBitOffsets(Varlen):
    """Keeps each sequence's first key in 16 bits, so that one which starts past 65,535 reads earlier keys."""

    def split_keys(self, tensor, lengths):
        starts = itertools.accumulate(lengths, initial=0)
        return [tensor.narrow(1, start % 2**16, length) for start, length in zip(starts, lengths, strict=False)]
