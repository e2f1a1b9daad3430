"""ggml-org/llama.cpp#26708: Metal's RMS norm cuts the threadgroup to the row's length, which can leave a last SIMD
group with fewer lanes than there are groups. It reads only as many partial sums as it has lanes, and scales wrongly.

Chosen: no fused weight, at most 1024 threads; only the short group's own elements are wrong, as the source implies.
"""

import torch
import torch.nn.functional as F

kwargs = {"eps": 1e-6}


def reference(x, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _kernel(x, eps, fixed):
    width = x.shape[-1]
    assert width > 0
    vector = 4 if width % 4 == 0 else 1
    items = width // vector
    threads = min(1024, -(-items // 32) * 32 if fixed else items)
    groups = -(-threads // 32)
    squares = x.float().square().unflatten(-1, (items, vector)).sum(-1)
    per_thread = F.pad(squares, (0, -items % threads)).unflatten(-1, (-1, threads)).sum(-2)
    shared = F.pad(per_thread, (0, -threads % 32)).unflatten(-1, (groups, 32)).sum(-1)
    # Lane i of each group loads partial sum i, and the group adds up what its lanes hold.
    lanes = (threads - 32 * torch.arange(groups)).clamp(max=32)
    totals = torch.where(torch.arange(groups) < lanes[:, None], shared[..., None, :], 0).sum(-1)
    owner = torch.arange(width) // vector % threads // 32
    return (x.float() * torch.rsqrt(totals / width + eps)[..., owner]).to(x.dtype)


def bad(x, eps):
    return _kernel(x, eps, fixed=False)


def ok(x, eps):
    return _kernel(x, eps, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(3, 4, 5, 64),)


def _error(fn, args):
    want = reference(*(a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in args), **kwargs)
    return ((fn(*args, **kwargs) - want).abs().max() / want.abs().max()).item()


def trigger():
    assert _error(ok, example()) < 1e-5
    assert _error(bad, example()) < 1e-5
    for width in (33, 132, 260):
        args = (torch.randn(3, 4, 5, width),)
        assert _error(ok, args) < 1e-5
        assert _error(bad, args) > 1e-2
