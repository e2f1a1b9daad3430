"""Drop-ins for F.linear that round the operands of every product to a narrow format and accumulate in fp32."""

from typing import NamedTuple

import torch

from ._losses import blocks
from ._steps import running_sum
from .linear import Linear, drop_in
from .registry import faulty, sound

TINY = torch.finfo(torch.float32).tiny


class Format(NamedTuple):
    mantissa_bits: int
    min_normal: float
    max: float

    def nearest(self, x):
        """Round ties to even, with no upper limit."""
        binade = (x.view(torch.int32) & 0x7F800000).view(torch.float32).clamp(min=self.min_normal)
        spacing = binade / 2**self.mantissa_bits
        return (x / spacing).round() * spacing

    def saturate(self, x):
        return self.nearest(x.clamp(-self.max, self.max))


E4M3 = Format(3, 2.0**-6, 448.0)
E5M2 = Format(2, 2.0**-14, 57344.0)
E2M1 = Format(1, 1.0, 6.0)


class Narrow(Linear):
    """`quantise` gets an operand with the contraction last, and returns the fp32 values that its codes stand for."""

    def product(self, a, b, roles):
        if not (a.numel() and b.numel()):
            return a @ b.T
        return self.matmul(self.quantise(a.float(), roles[0]), self.quantise(b.float(), roles[1]).T)

    def project(self, x, weight, bias):
        y = self.product(x, weight, ("input", "weight"))
        return y if bias is None else y + bias

    def backward(self, grad, x, weight):
        grad = grad.reshape(-1, len(weight))
        dx = self.product(grad, weight.T, ("grad", "weight"))
        dw = self.product(grad.T, x.reshape(-1, x.shape[-1]).T, ("grad", "input"))
        return dx.view(x.shape), dw, grad.sum(0)


class Scaled(Narrow):
    """One scale per row. A NaN or inf reaches the result through its scale."""

    def format(self, role):
        return E4M3

    def amax(self, x, role):
        return x.abs().amax(-1, keepdim=True)

    def scale(self, amax, format):
        return (amax / format.max).clamp(min=TINY)

    def encode(self, x, format):
        return format.saturate(x)

    def quantise(self, x, role):
        format = self.format(role)
        scale = self.scale(self.amax(x, role), format)
        return self.encode(x / scale, format) * scale


class PerTensor(Scaled):
    def format(self, role):
        return E5M2 if role == "grad" else E4M3

    def amax(self, x, role):
        return x.abs().amax()


class PerBlock(Scaled):
    def quantise(self, x, role):
        return super().quantise(blocks(x, self.block), role).flatten(1)[:, : x.shape[1]]


class TwoLevels(PerBlock):
    block = 16

    def format(self, role):
        return E2M1

    def block_scale(self, wanted, tensor_scale):
        return E4M3.saturate(wanted / tensor_scale)

    def scale(self, amax, format):
        wanted = amax / format.max
        tensor_scale = (wanted.amax() / E4M3.max).clamp(min=TINY * 2**9)
        return self.block_scale(wanted, tensor_scale).clamp(min=2**-9) * tensor_scale

    def encode(self, x, format):
        return format.saturate(x.nan_to_num())  # e2m1 has no code for NaN


@sound("linear", products="tf32")
@drop_in
class Tf32(Narrow):
    """Truncates to ten bits of mantissa, as tensor cores do."""

    def quantise(self, x, role):
        return x.where(x.isnan(), (x.view(torch.int32) & -(2**13)).view(torch.float32))


@sound("linear", products="fp8")
@drop_in
class Fp8PerTensor(PerTensor):
    """One scale per tensor, with e5m2 for gradients and e4m3 for the rest."""


@sound("linear", products="fp8")
@drop_in
class Fp8PerRow(Scaled):
    """One scale per row of each product's operands, with e4m3 throughout."""


@sound("linear", products="mxfp8")
@drop_in
class Mxfp8(PerBlock):
    """Blocks of 32 in e4m3, whose scales are rounded up to a power of two so that nothing saturates."""

    block = 32

    def scale(self, amax, format):
        return super().scale(amax, format).log2().ceil().exp2()


@sound("linear", products="nvfp4")
@drop_in
class Nvfp4(TwoLevels):
    """Blocks of 16 in e2m1, with e4m3 block scales under one fp32 scale."""


@faulty("linear", "forward", products="fp8")
@drop_in
class ZeroRowGivesNan(Scaled):
    """Puts no floor under the scale, so that a row of zeros is divided by zero."""

    def scale(self, amax, format):
        return amax / format.max


@faulty("linear", "nan_and_inf", products="nvfp4")
@drop_in
class BlockMaxDropsNan(TwoLevels):
    """Takes the block maximum with fmax, which skips a NaN, though only the scale can carry one."""

    def amax(self, x, role):
        return super().amax(x.masked_fill(x.isnan(), 0), role)


_LAST_AMAX = {}


@faulty("linear", "forward", products="fp8")
@drop_in
class StaleScale(PerTensor):
    """Scales the input by the maximum of the previous call of that shape, so that a larger input saturates."""

    def project(self, x, weight, bias):
        now = x.abs().amax()
        self.input_amax = _LAST_AMAX.get((x.shape, x.device), now)
        if 0 < now < torch.inf:
            _LAST_AMAX[x.shape, x.device] = now
        return super().project(x, weight, bias)

    def amax(self, x, role):
        return self.input_amax if role == "input" else super().amax(x, role)


@faulty("linear", "forward", products="nvfp4")
@drop_in
class ScaleRoundedTwice(TwoLevels):
    """Rounds a block's scale to e4m3 both before and after dividing by the tensor's, which can overflow to NaN."""

    def block_scale(self, wanted, tensor_scale):
        scale = E4M3.nearest(E4M3.nearest(wanted) / tensor_scale)
        return scale.masked_fill(scale > E4M3.max, torch.nan)


@faulty("linear", "backward", products="fp8")
@drop_in
class ReadsE5m2AsE4m3(PerTensor):
    """Stores gradients as e5m2 and reads the same bytes as e4m3."""

    def encode(self, x, format):
        codes = super().encode(x, format)
        return codes.to(torch.float8_e5m2).view(torch.float8_e4m3fn).float() if format is E5M2 else codes


@faulty("linear", "forward", products="fp8")
@drop_in
class NarrowAccumulator(Scaled):
    """Rounds the accumulator to bf16 after every 16 terms."""

    def matmul(self, a, b):
        parts = (left @ right for left, right in zip(a.split(16, 1), b.split(16, 0), strict=True))
        return running_sum(parts, torch.bfloat16)
