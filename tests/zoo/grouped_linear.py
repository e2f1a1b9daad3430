"""Kernels that multiply each expert's run of rows by that expert's weight."""

import math

import torch

from ._steps import Steps, lowered, named_after, running_sum, widen
from .registry import faulty, sound


def drop_in(steps):
    def grouped_linear(input, weight, offsets):
        return steps(counts=row_counts(offsets).tolist())(input, weight)

    return named_after(steps, grouped_linear)


def row_counts(offsets):
    return offsets.diff(prepend=offsets.new_zeros(1)).long()


class GroupedLinear(Steps):
    def output_dtype(self):
        return self.autocast or self.dtypes[0]

    def project(self, rows, weight):
        return rows @ weight.T

    def forward(self, x, weight):
        return torch.cat(list(map(self.project, x.split(self.counts), weight))), (x, weight)

    def weight_grad(self, grad, rows):
        return grad.T @ rows

    def backward(self, grad, x, weight):
        grads = grad.split(self.counts)
        dweight = torch.stack(list(map(self.weight_grad, grads, x.split(self.counts))))
        return torch.cat(list(map(torch.matmul, grads, weight))), dweight


@sound("grouped_linear")
@drop_in
class PerExpert(GroupedLinear):
    """One fp32 product for each expert, rounded once."""


@sound("grouped_linear")
def padded_tiles(input, weight, offsets):
    """Pads each expert's rows to whole tiles, as vLLM does, for one batched fp32 product."""
    input, weight = lowered(input, weight)
    counts, size = row_counts(offsets), max(math.ceil(len(input) / len(weight)), 1)
    tiles = (counts + size - 1) // size
    padding = tiles * size - counts
    slots = torch.arange(len(input), device=input.device) + (padding.cumsum(0) - padding).repeat_interleave(counts)
    with torch.autocast(input.device.type, enabled=False):
        x, weights = widen(input), widen(weight).repeat_interleave(tiles, 0)
        x = x.new_zeros(len(weights) * size, x.shape[1]).index_copy(0, slots, x)
        return (x.unflatten(0, (-1, size)) @ weights.mT).flatten(0, 1)[slots].to(input.dtype)


@faulty("grouped_linear", "backward")
@drop_in
class IdleExpertKeepsAccumulator(GroupedLinear):
    """An expert with no rows does not clear the accumulator, and gets the gradient of the one before it."""

    accumulator = None

    def weight_grad(self, grad, rows):
        if len(rows) or self.accumulator is None:
            self.accumulator = super().weight_grad(grad, rows)
        return self.accumulator


@faulty("grouped_linear", "forward")
@drop_in
class ExpertsInOneByte(GroupedLinear):
    """Keeps the expert's number in a byte, so that those past 255 use another's weight."""

    def forward(self, x, weight):
        return super().forward(x, weight[torch.arange(len(weight)) % 256])


@faulty("grouped_linear", "forward")
@drop_in
class GridSizedForBalance(GroupedLinear):
    """Launches tiles of 128 for four times the mean load, and never writes the rest of a busier expert's rows."""

    def project(self, rows, weight):
        y = super().project(rows, weight)
        y[128 * math.ceil(4 * sum(self.counts) / len(self.counts) / 128) :] = 0
        return y


@faulty("grouped_linear", "backward", dtype="bf16")
@drop_in
class WeightGradInHalf(GroupedLinear):
    """Keeps an expert's gradient in the weight's dtype between tiles of 64 rows."""

    def weight_grad(self, grad, rows):
        return running_sum(map(super().weight_grad, grad.split(64), rows.split(64)), self.dtypes[1])
