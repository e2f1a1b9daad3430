"""flashinfer-ai/flashinfer#456: the renormalising kernels bisect for their cut-off and stop once the interval is
narrower than a fixed eps. With a large vocabulary many probabilities fit inside that interval, and too many are kept.

Chosen: the top-k kernel, with the eps of 1e-5 that the report names. Ties at the cut-off are all kept. `ok` bisects
until one value is left in the interval. Both ask for finite, non-negative input.
"""

import torch

from tests.reported.comparing import outputs_agree

EPS = 1e-5


def reference(probs, k):
    wide = probs.to(torch.promote_types(probs.dtype, torch.float32))
    kept = wide * (wide >= wide.topk(min(k, wide.shape[1])).values[:, -1:])
    return kept / kept.sum(1, keepdim=True)


def _kernel(probs, k, fixed):
    assert probs.ndim == 2 and probs.numel() > 0 and k >= 1
    probs = probs.float()
    assert probs.isfinite().all() and (probs >= 0).all()
    low, high = torch.zeros(len(probs), 1), probs.amax(1, keepdim=True)
    while k < probs.shape[1]:
        if fixed:
            least = torch.where(probs > low, probs, torch.inf).amin(1, keepdim=True)
            going = least < torch.where(probs <= high, probs, 0).amax(1, keepdim=True)
        else:
            going = high - low > EPS
        mid = low + (high - low) / 2
        going &= (low < mid) & (mid < high)
        if not going.any():
            break
        enough = (probs > mid).sum(1, keepdim=True) >= k
        low, high = torch.where(going & enough, mid, low), torch.where(going & ~enough, mid, high)
    kept = probs * (probs > low)
    return kept / kept.sum(1, keepdim=True)


def bad(probs, k):
    return _kernel(probs, k, fixed=False)


def ok(probs, k):
    return _kernel(probs, k, fixed=True)


def example():
    torch.manual_seed(0)
    weights = torch.rand(4, 111)
    return weights / weights.sum(1, keepdim=True), 10


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-4, atol=1e-7)


def trigger():
    assert _right(ok, example())
    weights = torch.rand(2, 128256)
    args = weights / weights.sum(1, keepdim=True), 10
    assert _right(ok, args)
    assert not _right(bad, args)
