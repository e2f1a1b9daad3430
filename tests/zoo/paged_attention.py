"""Kernels for decoding on a paged cache, which keep a running maximum over blocks of pages."""

import torch

from ._steps import named_after
from .registry import faulty, sound


def drop_in(steps):
    def paged_attention(query, key_cache, value_cache, block_table, lengths, key_scale=1, value_scale=1):
        with torch.autocast(query.device.type, enabled=False):
            caches = steps().read(key_cache) * key_scale, steps().read(value_cache) * value_scale
            return steps().attend(query, *caches, block_table, lengths).to(query.dtype)

    return named_after(steps, paged_attention)


class Paged:
    hidden = -torch.inf

    def read(self, cache):
        return cache.float()

    def in_use(self, lengths, page_size):
        return lengths

    def for_each_head(self, tensor, heads):
        return tensor.repeat_interleave(heads // tensor.shape[2], 2)

    def stored(self, weights, dtype):
        return weights

    def attend(self, query, key_cache, value_cache, table, lengths):
        page, q = key_cache.shape[1], query.float() * query.shape[-1] ** -0.5
        top, total, output, start = q.new_full(q.shape[:2], -torch.inf), 0, 0, 0
        for pages in table.split(64, 1):
            k, v = (self.for_each_head(each[pages].flatten(1, 2), q.shape[1]) for each in (key_cache, value_cache))
            is_unused = start + torch.arange(k.shape[1]) >= self.in_use(lengths, page)[:, None, None]
            scores = torch.einsum("bhd,bshd->bhs", q, k).masked_fill(is_unused, self.hidden)
            before, top, start = top, top.maximum(scores.amax(-1)), start + k.shape[1]
            weights, kept = (scores - top[..., None]).exp(), (before - top).exp()
            total = total * kept + weights.sum(-1)
            output = output * kept[..., None] + torch.einsum("bhs,bshd->bhd", self.stored(weights, query.dtype), v)
        return output / total[..., None]


@sound("paged_attention")
@drop_in
class RoundsOnce(Paged):
    """Works in fp32."""


@sound("paged_attention")
@drop_in
class RoundsWeights(Paged):
    """Rounds the weights before their product with the values, as tensor cores demand."""

    def stored(self, weights, dtype):
        return weights.to(dtype).float()


@faulty("paged_attention", "forward")
@drop_in
class ReadsWholePages(Paged):
    """Does not mask the unused slots of the last page."""

    def in_use(self, lengths, page_size):
        return (lengths + page_size - 1) // page_size * page_size


@faulty("paged_attention", "forward")
@drop_in
class HeadsTakeTurns(Paged):
    """Pairs the query heads with the key heads in turn, and not in runs."""

    def for_each_head(self, tensor, heads):
        return tensor.repeat(1, 1, heads // tensor.shape[2], 1)


@faulty("paged_attention", "forward", dtype="bf16")
@drop_in
class ReadsFnuz(Paged):
    """Takes the cache for AMD's float8, whose numbers are half as large."""

    def read(self, cache):
        return (cache.view(torch.float8_e4m3fnuz) if cache.itemsize == 1 else cache).float().nan_to_num()


@faulty("paged_attention", "forward")
@drop_in
class FiniteMask(Paged):
    """Hides the unused slots with -10,000."""

    hidden = -1e4
