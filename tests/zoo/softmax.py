"""Drop-ins for F.softmax."""

import math

import torch

from ._losses import blocks
from ._steps import Steps, named_after, rounded, running_sum
from .registry import faulty, sound


def drop_in(steps):
    def softmax(input, dim):
        return steps(dim=dim)(input)

    return named_after(steps, softmax)


class Softmax(Steps):
    def exponentials(self, x):
        return (x - x.amax(-1, keepdim=True)).exp()

    def row_sum(self, terms):
        return terms.sum(-1, keepdim=True)

    def keep(self, y):
        return y

    def forward(self, x):
        weights = self.exponentials(x.movedim(self.dim, -1))
        y = weights / weights.sum(-1, keepdim=True)
        return y.movedim(-1, self.dim), (self.keep(y),)

    def backward(self, grad, y):
        grad = grad.movedim(self.dim, -1)
        return [(y * (grad - self.row_sum(grad * y))).movedim(-1, self.dim)]


class Blockwise(Softmax):
    """Shifts each block by its own maximum and then rescales it. Saves the rounded output, as Liger does."""

    lowest = torch.finfo(torch.float32).min

    def exponentials(self, x):
        tiles = blocks(x, min(x.shape[-1], 1024), -math.inf)
        tops = tiles.amax(-1, keepdim=True).clamp(min=self.lowest)
        weights = (tiles - tops).exp() * (tops - tops.amax(-2, keepdim=True)).exp()
        return weights.flatten(-2)[..., : x.shape[-1]]

    def keep(self, y):
        return rounded(y, self.output_dtype())


@sound("softmax")
@drop_in
class RoundsOnce(Softmax):
    """Saves the probabilities in fp32."""


@sound("softmax")
class BlockwiseModule(torch.nn.Softmax):
    """The blockwise kernel as a module."""

    def forward(self, input):
        return Blockwise(dim=self.dim)(input)


@faulty("softmax", "forward")
@drop_in
class NanOnMaskedBlock(Blockwise):
    """Subtracts -inf from -inf in a block of 1,024 that is wholly masked."""

    lowest = -math.inf


@faulty("softmax", "backward", dtype="bf16")
@drop_in
class DotInHalf(Softmax):
    """Backward keeps the sum of grad * y in the input's dtype between blocks of 128."""

    def row_sum(self, terms):
        return running_sum((block.sum(-1, keepdim=True) for block in terms.split(128, -1)), self.dtypes[0])


@faulty("softmax", "second_backward")
@drop_in
class ReusesSavedOutput(Softmax):
    """Backward writes its result over the saved probabilities."""

    def backward(self, grad, y):
        (dx,) = super().backward(grad, y)
        y.data.copy_(dx.movedim(self.dim, -1))
        return [dx]
