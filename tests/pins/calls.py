"""What counts in further calls of a kernel."""

import torch

from ._tools import Pin, bf16, judge, randn, running_sum, stored


def _sum(x):
    return x.sum(-1)


def _doubled(error, also):
    """`error` gives the relative error of a call, in units of about one budget."""
    return judge(lambda x: x * (2 + 2 * 2.7e-6 * error(x)), lambda x: x * 2, randn(16, 32).sigmoid() + 1, also=also)


def other_order_when_strided():
    """A long sum in fp32 that has two lanes if its input is contiguous, and otherwise one."""
    x = randn(2, 2**15, seed=493).abs()
    return judge(lambda x: running_sum(x, lanes=2 if x.is_contiguous() else 1), _sum, x, also="strided")


def worse_when_strided():
    """A kernel that uses half of its budget, and three times as much on a strided input."""
    return _doubled(lambda x: 0.5 if x.is_contiguous() else 1.5, "strided")


def other_order_in_small_batches():
    """A long sum in fp32 that has 32 lanes for a batch of 4, and one for fewer rows."""

    def kernel(x):
        return running_sum(x.flatten(1), lanes=32 if len(x) >= 4 else 1)

    return judge(kernel, lambda x: x.sum((1, 2, 3)), randn(4, 64, 32, 32).abs(), also="other_batches")


def wrong_in_small_batches():
    """A kernel that is off by three budgets on a small batch."""
    return _doubled(lambda x: 3 * (len(x) < 16), "other_batches")


def luckier_on_the_first_values():
    """One long running sum in fp32, whose roundings happen to cancel better on the example."""
    return judge(running_sum, _sum, randn(2**16, seed=14).abs(), also="between_calls")


def stale_trace():
    """A kernel that adds a trace of the difference from its first input, of about six budgets."""
    first = randn(16, 32).sigmoid() + 1
    return judge(lambda x: x * 2 + 8e-5 * (first - x), lambda x: x * 2, first.clone(), also="between_calls")


def kink_at_the_first_place():
    """|x * y - z| with a stored product, which takes the other side of the kink just where an infinity is put."""
    x, y, z = (bf16(100, seed=seed) for seed in range(3))
    x[43], y[43], z[43] = 1 + 2**-7, 1 - 2**-7, 1

    def kernel(x, y, z):
        difference = stored(x.float() * y.float()) - z.float()
        return difference.where(difference >= 0, -difference).to(x.dtype)

    return judge(kernel, lambda x, y, z: (x * y - z).abs(), x, y, z.requires_grad_(), also="nan_and_inf")


def swallowed_beside_a_mask():
    """A masked copy that turns NaN into 0, where the mask hides one of the three places."""
    hidden = torch.arange(100) < 20

    def reference(x):
        return x.masked_fill(hidden, 0)

    return judge(lambda x: reference(x).nan_to_num(), reference, bf16(100), also="nan_and_inf")


def _softmax_of_at_most(largest):
    def kernel(x):
        return x.float().clamp(max=largest).softmax(-1).to(x.dtype)

    return judge(kernel, lambda x: x.softmax(-1), bf16(8, 32), also="nan_and_inf")


def softmax_at_its_limit():
    """A softmax that takes inf for 10, and so gives it all but 0.2% of the mass."""
    return _softmax_of_at_most(10)


def softmax_short_of_its_limit():
    """The same with 6, which leaves a tenth to the others."""
    return _softmax_of_at_most(6)


def _noisy(x):
    return x + torch.randn(x.shape)


def noise_in_whole_blocks():
    """Noise drawn in whole blocks of 16, which changes the last 16 of the reference's 107 numbers."""
    return judge(lambda x: x + torch.randn(112)[:107], _noisy, randn(107))


def noise_whose_counter_wraps():
    """Noise that starts again for the last 7% of the elements, which their distribution does not show."""
    return judge(lambda x: x + torch.randn(4096)[torch.arange(4096) % 3800], _noisy, randn(4096))


PINS = {
    "CLEARLY_WORSE": Pin(1, 4, other_order_when_strided, worse_when_strided),
    "OTHER_ORDER": Pin(1, 4, other_order_in_small_batches, wrong_in_small_batches),
    "OTHER_VALUES": Pin(2, 8, luckier_on_the_first_values, stale_trace),
    "POISONED_PLACES": Pin(1, 3, kink_at_the_first_place, swallowed_beside_a_mask),
    "NEAR_ITS_LIMIT": Pin(0.001, 0.2, softmax_at_its_limit, softmax_short_of_its_limit),
    # Twice and half as far from 1.
    "SAME_DRAW": Pin(0.8, 0.95, noise_in_whole_blocks, noise_whose_counter_wraps),
}
