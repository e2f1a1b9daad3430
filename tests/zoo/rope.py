"""Kernels for rotary position embedding."""

import torch

from ._steps import Steps, named_after, widen
from .registry import faulty, sound


def drop_in(steps):
    def rope(input, cos, sin, interleaved=False):
        return steps(interleaved=interleaved)(input, cos, sin)

    return named_after(steps, rope)


def pairs(x, interleaved):
    return (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)


def join(first, second, interleaved):
    return torch.stack([first, second], -1 if interleaved else -2).flatten(-2)


class Rope(Steps):
    def angles(self, table):
        return pairs(table, self.interleaved)[0]

    def rotate(self, x, cos, sin):
        (a, b), cos, sin = pairs(x, self.interleaved), self.angles(cos), self.angles(sin)
        return join(a * cos - b * sin, b * cos + a * sin, self.interleaved)

    def forward(self, x, cos, sin):
        return self.rotate(x, cos, sin), (cos, sin)

    def backward(self, grad, cos, sin):
        return self.rotate(grad, cos, -sin), None, None


@sound("rope")
@drop_in
class RotatesBack(Rope):
    """Reads each angle once, and rotates the upstream gradient the other way."""


@sound("rope")
def complex_product(input, cos, sin, interleaved=False):
    """Multiplies complex numbers with fp32 parts, as Llama's first code does."""
    turn = torch.complex(*(pairs(widen(table), interleaved)[0] for table in (cos, sin)))
    y = torch.complex(*pairs(widen(input), interleaved)) * turn
    return join(y.real, y.imag, interleaved).to(input.dtype)


@faulty("rope", "backward")
@drop_in
class BackwardNeverInterleaved(Rope):
    """Backward pairs the two halves of a head, whatever forward did."""

    def backward(self, grad, cos, sin):
        return Rope(interleaved=False).backward(grad, cos, sin)


@faulty("rope", "forward", dtype="bf16")
@drop_in
class PositionsInHalf(Rope):
    """Keeps the position in the input's dtype, which in bf16 counts exactly only to 256."""

    def angles(self, table):
        positions = torch.arange(len(table), device=table.device).to(self.dtypes[0])
        return super().angles(table)[positions.float().clamp(max=len(table) - 1).long()]


@faulty("rope", "forward")
@drop_in
class HeadSizeUpTo256(Rope):
    """Rotates one block of 128 pairs, and passes the rest of a larger head through."""

    def rotate(self, x, cos, sin):
        pair = torch.arange(x.shape[-1] // 2, device=x.device)
        return torch.where(join(pair, pair, self.interleaved) < 128, super().rotate(x, cos, sin), x)


@faulty("rope", "inputs_untouched")
@drop_in
class RotatesUpstreamInPlace(Rope):
    """Backward writes its result over a contiguous upstream gradient."""

    def load_grad(self, grad):
        self.buffer = grad.contiguous()
        return widen(grad)

    def store_grads(self, grads, needed):
        return self.buffer.copy_(grads[0]), None, None
