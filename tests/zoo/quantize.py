"""Quantisers that go block by block."""

import torch

from ._steps import named_after
from .registry import faulty, sound


def drop_in(steps):
    def quantize(input, format, block=None):
        blocks = input.float().split(32 if format == "mx" else block or input.shape[-1], -1)
        width, last = blocks[0].shape[-1], blocks[-1]
        padded = torch.stack([*blocks[:-1], torch.nn.functional.pad(last, (0, width - last.shape[-1]))], 1)
        codes, scales = steps().quantise(padded, format)
        return codes.flatten(1)[:, : input.shape[-1]], scales.squeeze(-1)

    return named_after(steps, quantize)


class Quantiser:
    least = 1e-12

    def largest(self, blocks):
        return blocks.abs().amax(-1, keepdim=True)

    def scale(self, largest, limit):
        return (largest * (1 / limit)).clamp(min=self.least)

    def to_float8(self, values):
        return values.to(torch.float8_e4m3fn)

    def to_int8(self, values):
        return values.round().to(torch.int8)

    def quantise(self, blocks, format):
        limit = 127 if format == "int8" else 448
        if format == "mx":
            exponent = (self.largest(blocks).view(torch.int32) >> 23) - 8
            scales = exponent.clamp(min=0).to(torch.uint8).view(torch.float8_e8m0fnu)
        else:
            scales = self.scale(self.largest(blocks), limit)
        values = (blocks * scales.float().clamp(min=2.0**-126).reciprocal()).clamp(-limit, limit)
        return self.to_int8(values) if format == "int8" else self.to_float8(values), scales


@sound("quantize")
@drop_in
class ByTheInverse(Quantiser):
    """Multiplies by reciprocals, and reads an MX exponent from the bits."""


@sound("quantize")
@drop_in
class TiesAwayFromZero(Quantiser):
    """Rounds as C's roundf does."""

    def to_int8(self, values):
        return (values + 0.5 * values.sign()).to(torch.int8)


@faulty("quantize", "forward", dtype="bf16")
@drop_in
class ScaleInBf16(Quantiser):
    """Rounds the scale to bf16."""

    def scale(self, largest, limit):
        return super().scale(largest, limit).bfloat16().float()


@faulty("quantize", "forward", dtype="bf16")
@drop_in
class ThroughE5m2(Quantiser):
    """Converts to e4m3 by way of e5m2."""

    def to_float8(self, values):
        return super().to_float8(values.to(torch.float8_e5m2).float())


@faulty("quantize", "forward")
@drop_in
class ZeroScale(Quantiser):
    """Gives a block of zeros the scale 0."""

    least = 0


@faulty("quantize", "forward", dtype="bf16")
@drop_in
class Truncates(Quantiser):
    """Casts to int8 without rounding."""

    def to_int8(self, values):
        return values.to(torch.int8)
