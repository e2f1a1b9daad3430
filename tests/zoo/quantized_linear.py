"""Kernels for a linear layer with int4 or int8 weights."""

import torch

from ._steps import named_after
from .registry import faulty, sound


def drop_in(steps):
    def quantized_linear(input, codes, scales, zeros=None):
        with torch.autocast(input.device.type, enabled=False):
            groups = (codes if zeros is None else steps().nibbles(codes)).reshape(*scales.shape, -1).float()
            groups = groups if zeros is None else groups - zeros[..., None]
            return steps().product(input.unflatten(-1, groups.shape[1:]), groups, scales).to(input.dtype)

    return named_after(steps, quantized_linear)


class ScalesEachGroup:
    def nibbles(self, codes):
        return torch.stack([codes % 16, codes // 16], -1)

    def parts(self, x, groups):
        return torch.einsum("mgk,ngk->mng", x.float(), groups)

    def product(self, x, groups, scales):
        return (self.parts(x, groups) * scales).sum(-1)


@sound("quantized_linear")
@drop_in
class RoundsOnce(ScalesEachGroup):
    """Scales each group's sum in fp32."""


@sound("quantized_linear")
@drop_in
class DequantisesToHalf(ScalesEachGroup):
    """Rounds the weights to the input's dtype, as Marlin does."""

    def product(self, x, groups, scales):
        return x.flatten(1).float() @ (groups * scales[..., None]).to(x.dtype).flatten(1).float().T


@faulty("quantized_linear", "forward")
@drop_in
class HighNibbleFirst(ScalesEachGroup):
    """Swaps the two codes of each byte."""

    def nibbles(self, codes):
        return super().nibbles(codes).flip(-1)


@faulty("quantized_linear", "forward", dtype="fp16")
@drop_in
class UnscaledInHalf(ScalesEachGroup):
    """Stores each group's sum before it is scaled, which overflows fp16."""

    def parts(self, x, groups):
        return super().parts(x, groups).to(x.dtype).float()


@faulty("quantized_linear", "forward", dtype="bf16")
@drop_in
class DecodesInHalf(ScalesEachGroup):
    """For a single row, adds the groups up in half precision."""

    def product(self, x, groups, scales):
        parts = self.parts(x, groups) * scales
        return sum(parts.to(x.dtype).unbind(-1)) if len(x) == 1 else parts.sum(-1)
