"""The limits on a tensor, a row and an element."""

import torch

from ._tools import Pin, bf16, judge, randn, softmax, softmax_by_log, stored, with_gradient


def _unfused_softmax(x):
    wide = x.float()
    powers = stored(stored(wide - wide.amax(-1, keepdim=True)).exp())
    return (powers * stored(1 / stored(powers.sum(-1, keepdim=True)))).to(x.dtype)


def _off_by(spacings, elements):
    """The results are exact and lie in one binade, so each floor is 0.29 spacings."""

    def kernel(x):
        y = x * 2
        y[0, :elements] += spacings * 2**-6
        return y

    return judge(kernel, lambda x: x * 2, (1 + randn(64, 32).sigmoid() / 2).bfloat16(), floor="fused")


def stored_log_probabilities():
    """A softmax that is the exponential of a log_softmax in bf16."""
    return judge(softmax_by_log, softmax, bf16(8, 64) * 0.5)


def unfused_softmax():
    """A softmax that stores every step."""
    return judge(_unfused_softmax, softmax, bf16(32, 64) * 1.25)


def unfused_softmax_gradient():
    """Autograd through a softmax that stores every step."""
    return judge(_unfused_softmax, softmax, (bf16(256, 32, seed=13) * 2).requires_grad_())


def unfused_softmax_of_short_rows():
    """The same on rows of 8, whose elements err together."""
    return judge(_unfused_softmax, softmax, (bf16(4096, 8, seed=10) * 2).requires_grad_())


def unfused_softmax_of_one_long_row():
    """The same on one row, whose maximum collects the roundings of all the other gradients."""
    return judge(_unfused_softmax, softmax, (bf16(1, 16384, seed=2) * 0.5).requires_grad_())


def wrong_eps():
    """An RMSNorm in fp32 whose eps is 1e-5 for 1e-6."""

    def norm(eps):
        return lambda x: x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)

    return judge(norm(1e-5), norm(1e-6), randn(4, 256) * 0.92)


def wrong_row():
    """Most of one row of 32 is off by 3 spacings."""
    return _off_by(3, elements=28)


def wrong_element():
    """One element is off by 5 spacings."""
    return _off_by(5, elements=1)


def lost_small_elements():
    """A product that flushes what is below 1e-3, which is two results of 16,384."""
    x, y = (bf16(128, 128, seed=seed).abs() + 0.1 for seed in (0, 1))
    x[:2, 0], y[:2, 0] = 5e-4, 1
    return judge(lambda x, y: torch.nn.functional.hardshrink(x * y, 1e-3), torch.mul, x, y)


def wrong_element_of_a_gradient():
    """One of a softmax's 16,384 gradients is off by about 50 floors."""
    error = torch.zeros(16, 1024)
    error[0, 0] = 1.5e-4

    def kernel(x):
        return with_gradient(x.float(), error.add).softmax(-1).to(x.dtype)

    return judge(kernel, softmax, (bf16(16, 1024) * 0.5).requires_grad_())


PINS = {
    "WHOLE_LIMIT": Pin(2, 8, stored_log_probabilities, wrong_eps),
    "PART_LIMIT": Pin(4, 16, unfused_softmax_gradient, wrong_row),
    "SHORTEST_ROW": Pin(8, 64, unfused_softmax_of_short_rows, wrong_row),
    "ELEMENT_LIMIT": Pin(6, 24, unfused_softmax, wrong_element),
    "ELEMENTS_PER_EXCUSE": Pin(20_000, 5_000, unfused_softmax_of_one_long_row, lost_small_elements),
    "HEAVY_TAIL": Pin(1.5, 6, unfused_softmax_of_one_long_row, wrong_element_of_a_gradient),
}
