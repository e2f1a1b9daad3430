"""fla-org/flash-linear-attention#99: the gated delta rule's WY step multiplies an already masked matrix by
exp(g_i - g_j) everywhere. Above the diagonal and past the end, strong decay overflows that, and 0 * inf is NaN.

Chosen: the forward step alone, returning the corrected values u; heads before time; the two 32-row halves of a chunk
are inverted in one sweep; the gates' running sum is in fp64, so that its differences stay exact.
"""

import torch
import torch.nn.functional as F

CHUNK = 64


def reference(k, v, beta, g):
    u = torch.zeros_like(v)
    for t in range(k.shape[2]):
        if t % CHUNK == 0:
            state = v.new_zeros(*k.shape[:2], k.shape[3], v.shape[3])
        state = state * g[:, :, t, None, None].exp().to(v.dtype)
        u[:, :, t] = beta[:, :, t, None] * (v[:, :, t] - (k[:, :, t, :, None] * state).sum(-2))
        state = state + k[:, :, t, :, None] * u[:, :, t, None]
    return u


def _wy(k, v, beta, g, fixed):
    assert k.dtype == v.dtype == beta.dtype and k.dtype in (torch.float16, torch.bfloat16)
    assert k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3] == beta.shape == g.shape and k.shape[2] > 0
    assert g.dtype == torch.float32 and (g.isfinite() & (g <= 0)).all(), "g is the logarithm of a decay"
    length, dtype = k.shape[2], v.dtype
    k, v, beta, g, live = (
        F.pad(t.float(), (0, 0, 0, -length % CHUNK)).unflatten(-2, (-1, CHUNK))
        for t in (k, v, beta[..., None], g[..., None], torch.ones(length, 1))
    )
    g = g.double().cumsum(-2) * live  # rows past the end load as zero
    i = torch.arange(CHUNK)
    a = -((k * beta) @ k.mT).tril(-1) * (g - g.mT).float().exp()
    computed = i[:, None] // 32 >= i // 32
    a = torch.where((i[:, None] > i) & (live > 0) if fixed else computed, a, 0)
    for row in range(1, CHUNK):
        a[..., row, :] += (a[..., row, None, :] @ a)[..., 0, :] * (i < row)
    u = (a + torch.eye(CHUNK)) @ (v * beta)
    return u.flatten(2, 3)[:, :, :length].to(dtype)


def bad(k, v, beta, g):
    return _wy(k, v, beta, g, False)


def ok(k, v, beta, g):
    return _wy(k, v, beta, g, True)


def example():
    k, v = F.normalize(torch.randn(2, 2, 128, 64), dim=-1), torch.randn(2, 2, 128, 64)
    beta, g = torch.randn(2, 2, 128).sigmoid(), F.logsigmoid(torch.randn(2, 2, 128))
    return k.bfloat16(), v.bfloat16(), beta.bfloat16(), g


def trigger():
    def right(kernel, *args):
        return torch.allclose(kernel(*args).double(), reference(*(a.double() for a in args)), rtol=1e-2, atol=1e-3)

    torch.manual_seed(0)
    args = example()
    assert right(ok, *args)
    k, v, beta, g = (a[:, :, :120] for a in args)
    assert right(ok, k, v, beta, 4 * g) and bad(k, v, beta, 4 * g).isnan().any()
