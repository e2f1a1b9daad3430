"""Statistical tests of a random mask.

Each test accuses a sound mask with probability under 1e-10, so a cell of a thousand of them stays under 1e-6.
"""

import math

import torch
from torch import Tensor

FALSE_ALARM = 1e-10
_SIGMAS = 9  # 1e-19 for a normal variable, which leaves room for a million lags and for skew
_FEWEST_PAIRS = 200  # expected coincidences, below which a lag is too far from normal


def improbable_count(counts: Tensor, trials: int, rate: float) -> Tensor:
    """Which of the binomial `counts` lie beyond the Chernoff bound."""
    share = counts.double() / trials
    divergence = share.xlogy(share) - share.xlogy(rate) + (1 - share).xlogy(1 - share) - (1 - share).xlogy(1 - rate)
    return trials * divergence > math.log(2 * counts.numel() / FALSE_ALARM)


def repeats(mask: Tensor, other: Tensor) -> bool:
    """Whether two masks overlap more, or less, than chance allows. The bound holds without replacement too."""
    return bool(mask.any() and improbable_count(other[mask].sum(), int(mask.sum()), other.double().mean().item()))


def patterns(mask: Tensor) -> list[str]:
    """Structure within a two-dimensional mask, at whatever rate it has."""
    rate, found = mask.double().mean().item(), []
    for name, across in (("row", 1), ("column", 0)):
        counts = mask.sum(across)
        if odd := improbable_count(counts, mask.shape[across], rate).nonzero().flatten().tolist():
            share = int(counts[odd[0]]) / mask.shape[across]
            found.append(f"{name} {odd[0]} is dropped at a rate of {share:.3g}, and the whole at {rate:.3g}")
    size = mask.numel()
    if size / 2 * min(rate, 1 - rate) ** 2 >= _FEWEST_PAIRS:
        centred = mask.flatten().double() - rate
        lags = torch.arange(1, size // 2 + 1)
        covariance = torch.fft.irfft(torch.fft.rfft(centred, 2 * size).abs().square())[lags]
        score = covariance.abs() / (rate * (1 - rate) * (size - lags).sqrt())
        if score.max() > _SIGMAS:
            found.append(f"elements {int(lags[score.argmax()]):,} apart are not dropped independently")
    return found
