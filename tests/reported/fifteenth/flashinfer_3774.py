"""flashinfer-ai/flashinfer#3774: the top-k rejection sampler accepts a token when fewer than k tokens are strictly more
probable. All tokens tied at the boundary pass, so it draws from more than k of them.

Chosen: in place of a random draw, the functions return the distribution that the draw follows. The fix ranks ties by
token index; the lower index wins here.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(probs, k):
    wide = probs.to(torch.promote_types(probs.dtype, torch.float32))
    best = wide.argsort(dim=1, descending=True, stable=True)[:, :k]
    kept = torch.zeros_like(wide).scatter(1, best, wide.gather(1, best))
    return kept / kept.sum(1, keepdim=True)


def _kernel(probs, k, fixed):
    assert probs.ndim == 2 and probs.numel() > 0 and k >= 1
    probs = probs.float().contiguous()
    ahead = probs.shape[1] - torch.searchsorted(probs.sort(1).values, probs, right=True)
    accepted = ahead < k
    if fixed:
        boundary = probs == torch.where(accepted, probs, torch.inf).amin(1, keepdim=True)
        accepted &= ~boundary | (ahead + boundary.cumsum(1) <= k)
    mass = torch.where(accepted, probs, 0)
    return mass / mass.sum(1, keepdim=True)


def bad(probs, k):
    return _kernel(probs, k, fixed=False)


def ok(probs, k):
    return _kernel(probs, k, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(4, 1000).softmax(-1), 10


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-4, atol=1e-7)


def trigger():
    assert _right(ok, example())
    args = torch.tensor([[0.2, 0.5, 0.1, 0.2]]), 2
    assert _right(ok, args)
    assert not _right(bad, args)
