"""Routers that take the best expert k times."""

import torch
import torch.nn.functional as F

from ._steps import named_after
from .registry import faulty, sound


def drop_in(steps):
    def top_k_routing(logits, k, renormalize, scoring="softmax"):
        router = steps()
        scores = logits.float().sigmoid() if scoring == "sigmoid" else router.softmax(logits.float())
        weights = scores.gather(-1, ids := router.choose(scores.detach(), k))
        return weights / router.total(weights) if renormalize else weights, ids.int()

    return named_after(steps, top_k_routing)


class Router:
    taken = -1

    def softmax(self, logits):
        return logits.softmax(-1)

    def best(self, scores):
        return scores.argmax(-1, keepdim=True)

    def choose(self, scores, k):
        ids = []
        for _ in range(k):
            ids.append(self.best(scores))
            scores = scores.scatter(-1, ids[-1], self.taken)
        return torch.cat(ids, -1)

    def total(self, weights):
        return weights.sum(-1, keepdim=True)


@sound("top_k_routing")
@drop_in
class FirstOfTies(Router):
    """Takes the first of several tied experts."""


@sound("top_k_routing")
@drop_in
class LastOfTies(Router):
    """Takes the last of them."""

    def best(self, scores):
        return scores.shape[-1] - 1 - super().best(scores.flip(-1))


@faulty("top_k_routing", "forward")
@drop_in
class PadsWithZeros(Router):
    """Pads the experts to a power of two with logits of 0."""

    def softmax(self, logits):
        experts = logits.shape[-1]
        return F.pad(logits, (0, 2 ** (experts - 1).bit_length() - experts)).softmax(-1)[:, :experts]


@faulty("top_k_routing", "forward")
@drop_in
class FindsIdsByValue(Router):
    """Looks each of the best scores up, and so finds one of several tied experts twice."""

    def choose(self, scores, k):
        return (scores[:, None] == scores.topk(k).values[..., None]).int().argmax(-1)


@faulty("top_k_routing", "backward")
@drop_in
class TotalIsConstant(Router):
    """Leaves the renormalisation out of the gradient."""

    def total(self, weights):
        return super().total(weights).detach()
