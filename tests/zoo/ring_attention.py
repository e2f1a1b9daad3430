"""Attention with the tokens split among the ranks in equal contiguous parts."""

import torch

from ._shards import Sharded
from ._steps import named_after
from .registry import faulty, sound


def drop_in(steps):
    def ring_attention(query, key, value, group, is_causal=False):
        return steps(group=group, is_causal=is_causal)(query, key, value)

    return named_after(steps, ring_attention)


class Attention(Sharded):
    def first_query(self, tokens):
        return self.rank * tokens

    def own_part(self, grad):
        return self.all_reduce(grad).tensor_split(self.ranks, -2)[self.rank]

    def forward(self, q, k, v):
        k, v = (torch.cat(self.all_gather(t), -2) for t in (k, v))
        scores = q @ k.mT * q.shape[-1] ** -0.5
        if self.is_causal:
            future = scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(self.first_query(q.shape[-2]) + 1)
            scores = scores.masked_fill(future, -torch.inf)
        p = scores.softmax(-1)
        return p @ v, (q, k, v, p)

    def backward(self, grad, q, k, v, p):
        dp = grad @ v.mT
        ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
        return ds @ k, self.own_part(ds.mT @ q), self.own_part(p.mT @ grad)


@sound("ring_attention")
@drop_in
class GathersKeys(Attention):
    """Gathers the keys and values, and reduces their gradients in fp32."""


@faulty("ring_attention", "forward", world_size=3)
@drop_in
class WrongCausalOffset(Attention):
    """Aligns the causal mask with the last key, which is right only on the last rank."""

    def first_query(self, tokens):
        return (self.ranks - 1) * tokens


@faulty("ring_attention", "backward", world_size=2)
@drop_in
class KeyGradsNotReduced(Attention):
    """Leaves the other ranks' queries out of the gradients of keys and values."""

    def all_reduce(self, tensor):
        return tensor
