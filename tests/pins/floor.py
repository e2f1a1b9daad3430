"""What goes into a floor, which derived inputs are fair, and when a floor is too wide to judge by."""

import math

import torch
import torch.nn.functional as F

from ._tools import NOT_JUDGED, Pin, bf16, judge, randn, running_sum, softmax, stored, with_gradient
from .budget import wrong_eps

_LOG2_E = math.log2(math.e)


def _exp_of_product(kernel, size, seed):
    """One element outweighs the rest, so the floor rests on a single number from each draw."""
    return judge(kernel, lambda x, y: (x * y).exp(), bf16(size, seed=seed) * 2, bf16(size, seed=seed + 999) * 2)


def _by_exp2(x, y):
    return stored(stored(x.float() * _LOG2_E) * y.float()).exp2().to(x.dtype)


def exp2_of_128():
    """exp(x * y) as a power of 2, whose exponent is stored."""
    return _exp_of_product(_by_exp2, 128, seed=17)


def exp2_of_48():
    """The same on 48 elements, where the first four draws happen to err little."""
    return _exp_of_product(_by_exp2, 48, seed=268)


def wrong_peak():
    """exp(x * y) whose largest result of 128 is 8% too large."""

    def kernel(x, y):
        result = (x.float() * y.float()).exp()
        return result.where(result < result.max(), result * 1.08).to(x.dtype)

    return _exp_of_product(kernel, 128, seed=17)


def mean_in_three_roundings():
    """A mean that stores its sum, its count and their quotient."""

    def kernel(x):
        return (stored(x.float().sum()) / stored(torch.tensor(x.numel()))).to(x.dtype)

    return judge(kernel, torch.mean, bf16(261, seed=11) * 0.2 + 1, floor="fused")


def mean_with_wrong_count():
    """A mean of 64 that divides by 63."""
    return judge(lambda x: (x.float().sum() / 63).to(x.dtype), torch.mean, bf16(64) * 0.2 + 1.25, floor="fused")


def running_sum_of_images():
    """One running sum in fp32 over each image's 16,384 values."""
    return judge(lambda x: running_sum(x.flatten(1)), lambda x: x.sum((1, 2, 3)), randn(16, 32, 32, 16).abs())


def textbook_asinh():
    """log(x + sqrt(x² + 1)) in fp32, near zero."""
    return judge(lambda x: (x + (x * x + 1).sqrt()).log(), torch.asinh, randn(64, 128, seed=2) * 1e-3)


def shifted_tanh():
    """A tanh in fp32 that is off by 7e-7, near zero."""
    return judge(lambda x: x.tanh() + 7e-7, torch.tanh, randn(8, 16) * 1e-3)


class _FlashAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *operands):
        query, key, value = (each.float() for each in operands)
        scores = query @ key.mT
        output = stored(stored(scores.softmax(-1)) @ value)
        ctx.save_for_backward(query, key, value, output, scores.logsumexp(-1, keepdim=True))
        return output.bfloat16()

    @staticmethod
    def backward(ctx, upstream):
        (query, key, value, output, log_sum), upstream = ctx.saved_tensors, upstream.float()
        weights = ((query * _LOG2_E) @ key.mT - log_sum * _LOG2_E).exp2()
        by_score = stored(weights * (upstream @ value.mT - (upstream * output).sum(-1, keepdim=True)))
        return tuple(each.bfloat16() for each in (by_score @ key, by_score.mT @ query, stored(weights).mT @ upstream))


def flash_attention():
    """Attention whose backward pass works the probabilities out again from a log-sum-exp, in base 2."""
    operands = [(bf16(16, 8, seed=seed) / 2).requires_grad_() for seed in range(3)]
    return judge(_FlashAttention.apply, lambda q, k, v: (q @ k.mT).softmax(-1) @ v, *operands, also="far_above")


def finite_start_of_a_maximum():
    """A softmax whose running maximum starts at -50,000."""

    def kernel(x):
        powers = (x.float() - x.float().amax(-1, keepdim=True).clamp(min=-5e4)).exp()
        return (powers / powers.sum(-1, keepdim=True)).to(x.dtype)

    return judge(kernel, softmax, bf16(8, 32), also="far_below")


def _unit_triangle(a):
    return torch.eye(a.shape[-1]) + a.float().tril(-1)


def _judge_inverse(change, size):
    def kernel(a):
        inverse = torch.linalg.solve_triangular(_unit_triangle(a).double(), torch.eye(size).double(), upper=False)
        return change(inverse).float()

    return judge(kernel, lambda a: torch.linalg.inv(_unit_triangle(a)), randn(size, size) / 8, also="large")


def inverse_by_substitution():
    """That of a triangle with large elements, on which the reference's pivots lose every digit."""
    return _judge_inverse(lambda inverse: inverse, 32)


def saturating_inverse():
    """That of a small triangle, which stops at 100."""
    return _judge_inverse(lambda inverse: inverse.clamp(-100, 100), 3)


def gelu_that_halves_last():
    """A GELU that stores twice its result in fp16."""

    def kernel(x):
        return (x.float() * torch.erfc(x.float() * -math.sqrt(0.5))).half() / 2

    return judge(kernel, F.gelu, randn(8, 32).half(), also="far_above")


def saturating_gelu():
    """A GELU in fp16 that stops at 10,000."""
    return judge(lambda x: F.gelu(x.float()).clamp(max=1e4).half(), F.gelu, randn(8, 32).half(), also="far_above")


def _scaled_square(flushes_below):
    def kernel(x):
        square = x.square()
        return square.masked_fill(square < flushes_below, 0) * 4096

    return judge(kernel, lambda x: x.square() * 4096, torch.logspace(-21, -17, 1024))


def flushed_subnormals():
    """4096 x², where x² is flushed if it is subnormal in fp32."""
    return _scaled_square(flushes_below=2**-126)


def flushed_normals():
    """4096 x², where x² is flushed if it is below 5e-37."""
    return _scaled_square(flushes_below=5e-37)


def _centred(x, shift):
    shifted = x.float() + shift.float()
    return shifted - shifted.mean(-1, keepdim=True)


def stored_terms_of_a_zero_gradient():
    """Centred rows, whose shift gets the sum of their stored gradients, which would be 0."""

    def kernel(x, shift):
        return _centred(with_gradient(x.float() + shift.float(), stored), torch.zeros(()))

    return judge(kernel, _centred, bf16(32, 12).requires_grad_(), bf16(32, 1, seed=1).requires_grad_())


def wrong_tiny_gradient():
    """Centred rows plus 6e-11 times their shift, where the backward pass takes that factor for 6e-5."""

    def kernel(x, shift):
        return _centred(x, shift) + 6e-11 * with_gradient(shift.float(), lambda gradient: gradient * 1e6)

    def reference(x, shift):
        return _centred(x, shift) + 6e-11 * shift.float()

    return judge(kernel, reference, bf16(32, 12).requires_grad_(), bf16(32, 1, seed=1).requires_grad_())


def _rows_near_one(change, offset, deviation):
    """The reference's own rounding is about as large as the differences between the rows."""
    x = bf16(16, 32) * deviation
    return judge(lambda x: change(x.float() + 1).to(x.dtype), lambda x: x + offset - (offset - 1), x)


def rows_that_are_alike():
    """An exact kernel, on rows that differ by 11 spacings."""
    return _rows_near_one(torch.clone, offset=24, deviation=0.06)


def rows_in_the_wrong_order():
    """A kernel that moves its rows on by one, where they differ by 22 spacings."""
    return _rows_near_one(lambda y: y.roll(1, 0), offset=48, deviation=0.12)


PINS = {
    "DRAWS": Pin(2, 8, exp2_of_128, wrong_peak),
    "FEW_ELEMENTS": Pin(32, 128, exp2_of_48, wrong_peak),
    "SCALAR_ROUNDINGS": Pin(1, 9, mean_in_three_roundings, mean_with_wrong_count),
    "FP32_JITTER": Pin(8, 32, running_sum_of_images, wrong_eps),
    "FP32_FUNCTION_ERROR": Pin(2, 16, textbook_asinh, shifted_tanh),
    "LARGEST_SCORE": Pin(2**36, 2**15, flash_attention, finite_start_of_a_maximum),
    "ILL_CONDITIONED": Pin(math.inf, 1e-9, inverse_by_substitution, saturating_inverse),
    "HEADROOM": Pin(1, 8, gelu_that_halves_last, saturating_gelu),
    "FLUSHED": Pin(1e-36, 4e-34, flushed_subnormals, flushed_normals),
    "ZERO_GRADIENT": Pin(1e-17, 4e-10, stored_terms_of_a_zero_gradient, wrong_tiny_gradient),
    # A decoy fails no kernel. It only withholds a pass.
    "SURELY_WRONG": Pin(8, 32, rows_that_are_alike, rows_in_the_wrong_order, accused=NOT_JUDGED, caught=NOT_JUDGED),
}
