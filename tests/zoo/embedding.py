"""Drop-ins for F.embedding."""

import torch

from ._steps import Steps, named_after, running_sum
from .registry import faulty, sound


def drop_in(steps):
    def embedding(input, weight, padding_idx=None):
        return steps(input=input, padding_idx=padding_idx)(weight)

    return named_after(steps, embedding)


class Embedding(Steps):
    def indices(self):
        return self.input.flatten().long()

    def forward(self, weight):
        self.shape, indices = weight.shape, self.indices()
        return weight[indices].view(*self.input.shape, weight.shape[1]), (indices,)

    def scatter(self, grad, indices):
        return grad.new_zeros(self.shape).index_add_(0, indices, grad)

    def has_padding(self):
        return self.padding_idx is not None

    def backward(self, grad, indices):
        dweight = self.scatter(grad.reshape(len(indices), self.shape[1]), indices)
        if self.has_padding():
            dweight[self.padding_idx] = 0
        return [dweight]


class Sorted(Embedding):
    """Sorts the tokens, sums each one's gradients in runs of at most 256, and then adds the runs."""

    def scatter(self, grad, indices):
        indices, order = indices.sort(stable=True)
        starts = torch.arange(len(indices), device=grad.device) % 256 == 0
        starts[1:] |= indices.diff() != 0
        owners = indices[starts]
        runs = grad.new_zeros(len(owners), grad.shape[1]).index_add_(0, starts.cumsum(0) - 1, grad[order])
        return super().scatter(runs, owners)


@sound("embedding")
@drop_in
class Fp32Atomics(Embedding):
    """Adds each token's gradient into an fp32 table, and rounds once."""


@sound("embedding")
class SortedModule(torch.nn.Embedding):
    """The sorting kernel as a module."""

    def forward(self, input):
        return Sorted(input=input, padding_idx=self.padding_idx)(self.weight)


@faulty("embedding", "backward", dtype="bf16")
@drop_in
class HalfAtomics(Embedding):
    """Up to 256 blocks of tokens add into a table in the weight's dtype, which shows on a frequent token."""

    def scatter(self, grad, indices):
        size = max(64, len(indices) // 256)
        return running_sum(map(super().scatter, grad.split(size), indices.split(size)), self.dtypes[0])


@faulty("embedding", "backward")
@drop_in
class PaddingZeroIsNone(Embedding):
    """Takes padding_idx=0 to mean no padding."""

    def has_padding(self):
        return bool(self.padding_idx)


@faulty("embedding", "forward")
@drop_in
class SixteenBitTokens(Embedding):
    """Packs the tokens into 16 bits, so that a vocabulary over 65,536 wraps around."""

    def indices(self):
        return super().indices() % 2**16


@faulty("embedding", "between_calls")
@drop_in
class SharedTokenBuffer(Embedding):
    """Keeps the tokens for backward in a buffer that the next call of the same size overwrites."""

    buffer = torch.empty(0)

    def indices(self):
        indices, kernel = super().indices(), type(self)
        if (kernel.buffer.shape, kernel.buffer.device) != (indices.shape, indices.device):
            kernel.buffer = indices.clone()
        kernel.buffer.data.copy_(indices)
        return kernel.buffer
