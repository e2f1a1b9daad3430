"""The limits on the mean error."""

import torch

from ._tools import Pin, bf16, judge, layer_norm, randn, stored


def _truncated(value):
    return (value.view(torch.int32) & -0x10000).view(torch.float32).bfloat16()


def _truncated_product(x, y):
    return _truncated(x.float() * y.float())


def _few_levels(seed):
    """Equal values err alike, so the draws have a bias too."""
    return bf16(8, seed=seed)[torch.randint(8, (64, 64), generator=torch.Generator().manual_seed(seed))]


def _norm_with_stored_mean(rows, seed):
    def kernel(x):
        centred = x.float() - stored(x.float().mean(-1, keepdim=True))
        return (centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5)).to(x.dtype)

    return judge(kernel, layer_norm, (randn(rows, 64, seed=seed) + 3).bfloat16())


def rounded_reciprocal():
    """A mean of 5 that multiplies the sum by 1/5 in bf16."""
    fifth = stored(torch.tensor(1 / 5))
    return judge(lambda x: (x.float().sum(-1) * fifth).to(x.dtype), lambda x: x.mean(-1), bf16(64, 64, 5))


def unfused_sigmoid_of_few_levels():
    """A sigmoid that stores every step, on 8 distinct values."""
    return judge(lambda x: (1 / stored(1 + stored((-x.float()).exp()))).to(x.dtype), torch.sigmoid, _few_levels(39))


def stored_means_of_16_rows():
    """A LayerNorm that stores each row's mean, most of which happen to round one way."""
    return _norm_with_stored_mean(16, seed=180)


def stored_means_of_4_rows():
    """A LayerNorm that stores each row's mean, all of which happen to round alike."""
    return _norm_with_stored_mean(4, seed=21)


def truncation():
    """A product that is truncated to bf16."""
    return judge(_truncated_product, torch.mul, bf16(64, 64), bf16(64, 64, seed=1))


def truncation_of_16_rows():
    """The same on 16 rows of 16."""
    return judge(_truncated_product, torch.mul, bf16(16, 16), bf16(16, 16, seed=1))


def truncation_of_few_levels():
    """A sigmoid that is truncated to bf16, on 8 distinct values."""
    return judge(lambda x: _truncated(x.float().sigmoid()), torch.sigmoid, _few_levels(2))


PINS = {
    "BIAS_LIMIT": Pin(0.2, 0.9, rounded_reciprocal, truncation),
    "BIAS_OVER_DRAWS": Pin(2, 8, unfused_sigmoid_of_few_levels, truncation_of_few_levels),
    "BIAS_SIGMAS": Pin(3, 12, stored_means_of_16_rows, truncation_of_16_rows),
    "BIAS_FEWEST_ROWS": Pin(4, 32, stored_means_of_4_rows, truncation_of_16_rows),
}
