"""fla-org/flash-linear-attention#1085: the safe-gate DPLR kernels centre a chunk's cumulative gates on its middle
token, but step to it by K where a token is H * K long. With several heads the centre comes from another token or head.
It cancels on paper, yet the gated keys overflow or underflow when they are rounded for the matrix product.

Chosen: the intra-chunk part of dq in the backward kernel, in chunks of 16, with the gates summed inside. The limits on
gates and keys in fp16 are added here: beyond them even the right centre leaves that type's range.
"""

import torch

from tests.reported.comparing import outputs_agree

CHUNK = 16


def reference(d_scores, k, g):
    wide = torch.promote_types(k.dtype, torch.float32)
    out = []
    for d, keys, gates in zip(*(a.to(wide).split(CHUNK, 1) for a in (d_scores, k, g)), strict=True):
        n, total = keys.shape[1], gates.cumsum(1)
        future = torch.ones(n, n, dtype=torch.bool).triu(1)[:, :, None, None]
        decay = (total[:, :, None] - total[:, None]).masked_fill(future, -torch.inf).exp()
        out.append(torch.einsum("bihj,bijhk->bihk", d[..., :n], decay * keys[:, None]))
    return torch.cat(out, 1).to(k.dtype)


def _kernel(d_scores, k, g, fixed):
    assert k.ndim == 4 and k.numel() > 0 and g.shape == k.shape and d_scores.shape == (*k.shape[:3], CHUNK)
    assert d_scores.dtype == k.dtype and k.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert g.is_floating_point() and ((g >= -5) & (g <= 0)).all()
    if k.dtype == torch.float16:
        assert g.min() >= -0.875 and k.abs().max() <= 64
    time, heads = k.shape[1:3]
    total = torch.cat([c.cumsum(1) for c in g.float().split(CHUNK, 1)], 1)
    out = []
    for start in range(0, time, CHUNK):
        n = min(CHUNK, time - start)
        here = slice(start, start + n)
        centre = total.flatten(1, 2)[:, (start + n // 2) * (heads if fixed else 1) + torch.arange(heads)]
        shifted = total[:, here] - centre[:, None]
        keys = (k[:, here].float() * (-shifted).exp()).to(k.dtype).float()
        d = d_scores[:, here, :, :n].float().transpose(1, 2).tril()
        out.append((d @ keys.transpose(1, 2)).transpose(1, 2) * shifted.exp())
    return torch.cat(out, 1).to(k.dtype)


def bad(d_scores, k, g):
    return _kernel(d_scores, k, g, fixed=False)


def ok(d_scores, k, g):
    return _kernel(d_scores, k, g, fixed=True)


def example():
    torch.manual_seed(0)
    g = torch.nn.functional.logsigmoid(torch.randn(2, 64, 4, 32)) / 16
    return torch.randn(2, 64, 4, CHUNK).half(), torch.randn(2, 64, 4, 32).half(), g


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 5e-3, atol=1e-2)


def trigger():
    assert _right(ok, example())
    g = torch.full((1, 16, 3, 16), -0.01)
    g[:, :, 0] = -0.85
    args = torch.randn(1, 16, 3, CHUNK).half(), torch.randn(1, 16, 3, 16).half(), g
    assert _right(ok, args)
    assert not _right(bad, args)
