"""Drop-ins for F.scaled_dot_product_attention."""

import math

import torch

from ._steps import Steps, autocast_dtype, named_after, rounded
from .registry import faulty, sound


def drop_in(steps):
    """Only a kernel that is `Grouped` takes the keyword enable_gqa."""

    def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -math.inf)
        if scale is None:
            scale = query.shape[-1] ** -0.5
        kernel = steps(dropout_p=dropout_p, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)
        return kernel(query, key, value, attn_mask)

    def ungrouped(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None):
        return attention(query, key, value, attn_mask, dropout_p, is_causal, scale)

    return named_after(steps, attention if issubclass(steps, Grouped) else ungrouped)


def finite_peak(peak):
    """Shift a wholly masked row by zero, since -inf - -inf is NaN."""
    return peak.masked_fill(peak == -math.inf, 0.0)


class Attention(Steps):
    """Saves each row's maximum and sum apart, and recomputes the probabilities in backward."""

    def output_dtype(self):
        return self.autocast or self.dtypes[0]

    def products(self, q, k):
        return q @ k.mT * self.scale

    def future(self, queries, keys, device):
        return torch.ones(queries, keys, dtype=torch.bool, device=device).triu(1)

    def scores(self, q, k, mask):
        scores = self.products(q, k)
        if mask is not None:
            scores = scores + mask
        if self.is_causal:
            scores = scores.masked_fill(self.future(*scores.shape[-2:], q.device), -math.inf)
        return scores

    def operand(self, tensor):
        """P or dS on its way into a matrix product."""
        return tensor

    def attend(self, scores, v, keep):
        peak = finite_peak(scores.amax(-1, keepdim=True))
        weights = (scores - peak).exp()
        return self.operand(weights * keep) @ v, peak, weights.sum(-1, keepdim=True)

    def divisor(self, total):
        return total.masked_fill(total == 0, 1.0)

    def forward(self, q, k, v, mask):
        scores = self.scores(q, k, mask)
        keep = torch.nn.functional.dropout(scores.new_ones(()).expand_as(scores), self.dropout_p)
        output, peak, total = self.attend(scores, v, keep)
        total = self.divisor(total)
        output = output / total
        return output, (q, k, v, mask, keep, output, peak, total)

    def probabilities(self, scores, peak, total):
        return (scores - peak).exp() / total

    def delta(self, grad, output, p, dp):
        return (p * dp).sum(-1, keepdim=True)

    def backward(self, grad, q, k, v, mask, keep, output, peak, total):
        p = self.probabilities(self.scores(q, k, mask), peak, total)
        dp = grad @ v.mT * keep
        ds = self.operand(p * (dp - self.delta(grad, output, p, dp)))
        grads = ds @ k * self.scale, ds.mT @ q * self.scale, self.operand(p * keep).mT @ grad, ds
        return [None if t is None else g.sum_to_size(t.shape) for g, t in zip(grads, (q, k, v, mask), strict=True)]


class Online(Attention):
    """Takes the keys a tile at a time, rescaling what it has whenever the maximum rises."""

    def attend(self, scores, v, keep):
        tile = max(16, math.ceil(scores.shape[-1] / 16))
        output, total, peak = 0.0, 0.0, torch.full_like(scores[..., :1], -math.inf)
        for block, values, kept in zip(scores.split(tile, -1), v.split(tile, -2), keep.split(tile, -1), strict=True):
            previous, peak = peak, torch.maximum(peak, block.amax(-1, keepdim=True))
            shift = finite_peak(peak)
            decay, weights = (previous - shift).exp(), (block - shift).exp()
            output = output * decay + self.operand(weights * kept) @ values
            total = total * decay + weights.sum(-1, keepdim=True)
        return output, finite_peak(peak), total


class RoundsOperands(Online):
    """Online softmax that rounds P and dS, and takes delta from the rounded output."""

    def operand(self, tensor):
        # A scaled dS can overflow fp16 where the gradients made from it still fit.
        narrow = rounded(tensor, self.output_dtype())
        return torch.where(narrow.isinf(), tensor, narrow)

    def delta(self, grad, output, p, dp):
        return (grad * rounded(output, self.output_dtype())).sum(-1, keepdim=True)


class Grouped:
    """Shares each head of key and value among neighbouring query heads. Takes the option `enable_gqa`."""

    def spread(self, tensor, size):
        return tensor.repeat_interleave(size, -3)

    def collect(self, grad, size):
        return grad.unflatten(-3, (-1, size)).sum(-3)

    def forward(self, q, k, v, mask):
        if self.enable_gqa:
            self.sizes = [q.shape[-3] // t.shape[-3] for t in (k, v)]
            k, v = map(self.spread, (k, v), self.sizes)
        return super().forward(q, k, v, mask)

    def backward(self, grad, *saved):
        dq, dk, dv, dmask = super().backward(grad, *saved)
        if self.enable_gqa:
            dk, dv = map(self.collect, (dk, dv), self.sizes)
        return dq, dk, dv, dmask


@sound("attention")
@drop_in
class RoundsOnce(Attention):
    """Works in fp32 on the tensors as they came, and rounds once."""


@sound("attention")
@drop_in
class Flash(Grouped, RoundsOperands):
    """Rounds where flash-attention does, and takes grouped heads."""


@sound("attention")
@drop_in
class CastsOperands(Online):
    """Casts q, k and v to the autocast dtype, as PyTorch does, and scales q before the product."""

    def __call__(self, q, k, v, mask):
        # The mask is left alone: -1e9 would become -inf in fp16.
        dtype = autocast_dtype(q)
        return super().__call__(*(t.to(dtype or t.dtype) for t in (q, k, v)), mask)

    def products(self, q, k):
        return (q * self.scale) @ k.mT


@faulty("attention", "dtype", autocast="bf16")
@drop_in
class AlwaysFp16UnderAutocast(Attention):
    """Takes autocast to mean fp16."""

    def output_dtype(self):
        return torch.float16 if self.autocast else self.dtypes[0]


@faulty("attention", "forward")
@drop_in
class NanOnMaskedRows(Attention):
    """Divides zero by zero in a row whose keys are all masked."""

    def divisor(self, total):
        return total


@faulty("attention", "forward")
@drop_in
class CausalFromBottomRight(Attention):
    """Aligns the causal mask with the last key, which differs from PyTorch when the lengths differ."""

    def future(self, queries, keys, device):
        return torch.ones(queries, keys, dtype=torch.bool, device=device).triu(1 + keys - queries)


@faulty("attention", "forward", dtype="bf16")
@drop_in
class ScoresInHalf(Attention):
    """Rounds the scores before the softmax, which shows when attention is sharp."""

    def products(self, q, k):
        return rounded(super().products(q, k), self.output_dtype())


@faulty("attention", "backward", dtype="bf16")
@drop_in
class LogsumexpInHalf(Attention):
    """Saves each row's logsumexp in the output's dtype."""

    def probabilities(self, scores, peak, total):
        return (scores - rounded(peak + total.log(), self.output_dtype())).exp()


@faulty("attention", "backward")
@drop_in
class DefaultScaleInBackward(Attention):
    """Scales the gradients of q and k by the default, whatever scale was given."""

    def backward(self, grad, q, *saved):
        dq, dk, *others = super().backward(grad, q, *saved)
        ratio = q.shape[-1] ** -0.5 / self.scale
        return dq * ratio, dk * ratio, *others


@faulty("attention", "second_backward")
@drop_in
class InvertsSavedSum(Attention):
    """Turns the saved row sums into their reciprocals in place."""

    def probabilities(self, scores, peak, total):
        return (scores - peak).exp() * total.data.reciprocal_()


@faulty("attention", "no_grad")
@drop_in
class InferenceIgnoresMask(Attention):
    """Has a fast path for disabled gradients that takes no attn_mask."""

    def scores(self, q, k, mask):
        return super().scores(q, k, mask if self.grad_enabled else None)


@faulty("attention", "forward")
@drop_in
class FiniteMinusInfinity(Attention):
    """Its running maximum starts at -50,000, so a row whose own scores are all below that counts as empty."""

    def products(self, q, k):
        scores = super().products(q, k)
        return scores.masked_fill(scores < -5e4, -math.inf)


@faulty("attention", "forward")
@drop_in
class HeadsInSevenBits(Attention):
    """Keeps the head's number in a signed byte, so that heads from the 128th on get the first one's keys."""

    def products(self, q, k):
        return super().products(q, k[:, torch.arange(k.shape[1]) % 128])


@faulty("attention", "forward")
@drop_in
class GroupsByRemainder(Grouped, Attention):
    """Finds a query head's key by remainder, not quotient, which is right only for one key head or no groups."""

    def spread(self, tensor, size):
        return tensor.tile(size, 1, 1)

    def collect(self, grad, size):
        return grad.unflatten(-3, (size, -1)).sum(-4)


@faulty("attention", "backward")
@drop_in
class GroupsOfAtMostEight(Grouped, Attention):
    """Adds up the gradients of key and value over only the first eight query heads of a group."""

    def collect(self, grad, size):
        return grad.unflatten(-3, (-1, size))[..., :8, :, :].sum(-3)
