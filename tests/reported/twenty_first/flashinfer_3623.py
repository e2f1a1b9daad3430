"""flashinfer-ai/flashinfer#3623: top-p renormalisation narrows its threshold by thirds until one value is left between
the bounds. If the last two candidates are adjacent float32 numbers, the pivots can round onto the bounds, and the loop
never ends.

Chosen: a round that moves neither bound raises RuntimeError in place of the hang; ties at the threshold are all kept;
masses are summed in float64, so that only the pivots round. The real fix just stops at adjacent candidates; the fixed
twin then also tests the lower one, to be exact.
"""

import torch

from tests.reported.comparing import raises_a, relative_error


def reference(probs, top_p):
    ordered = probs.sort(-1, descending=True).values
    last = (ordered.double().cumsum(-1) < top_p).sum(-1, keepdim=True).clamp(max=probs.shape[-1] - 1)
    kept = probs.where(probs >= ordered.gather(-1, last), 0)
    return kept / kept.sum(-1, keepdim=True)


def _kernel(probs, top_p, fixed):
    assert probs.dtype == torch.float32 and probs.dim() == 2 and 0 < top_p <= 1
    assert (probs >= 0).all() and ((probs.sum(1) - 1).abs() < 1e-2).all()

    def enough(pivot):
        return probs.where(probs > pivot, 0).sum(1, keepdim=True, dtype=torch.float64) >= top_p

    low, high = torch.zeros(len(probs), 1), probs.amax(1, keepdim=True)
    running = enough(low) & (top_p < 1)
    while running.any():
        first, second = (high + 2 * low) / 3, (2 * high + low) / 3
        least = probs.where(probs > low, high).amin(1, keepdim=True)
        most = probs.where(probs <= high, low).amax(1, keepdim=True)
        past_first, past_second = enough(first), enough(second)
        new_low = second.where(past_second, first.where(past_first, low))
        new_high = high.where(past_second, torch.minimum(second.where(past_first, first), most))
        stuck = (new_low == low) & (new_high == high)
        low, high = new_low.where(running, low), new_high.where(running, high)
        running &= (least < most) & (least.nextafter(most) < most) if fixed else least != most
        if (running & stuck).any():
            raise RuntimeError("the search does not end")
    if fixed:
        least = probs.where(probs > low, high).amin(1, keepdim=True)
        low = least.where(enough(least) & (top_p < 1), low)
    kept = probs.where(probs > low, 0)
    return kept / kept.sum(1, keepdim=True)


def bad(probs, top_p):
    return _kernel(probs, top_p, False)


def ok(probs, top_p):
    return _kernel(probs, top_p, True)


def example():
    torch.manual_seed(0)
    weights = torch.rand(4, 111)
    return weights / weights.sum(1, keepdim=True), 0.9


def trigger():
    value = torch.linspace(0.17, 0.24, 200)
    neighbour = value.nextafter(torch.ones(1))
    close = torch.stack([1 - value - neighbour, neighbour, value], 1)
    for args in (example(), (close, 0.9), (close, 0.7)):
        assert relative_error(ok(*args), reference(*args)) < 1e-5
    assert raises_a(RuntimeError, bad, close, 0.9)
