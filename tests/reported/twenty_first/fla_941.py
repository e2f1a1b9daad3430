"""fla-org/flash-linear-attention#941: on GPUs with little shared memory, the backward of parallel attention cut the
value dimension into tiles of 64. Each tile's program stored its own dq and dk over the others', though both need the
sum over all values, so they were wrong for wider values whichever program stored last.

Chosen: the small-memory GPU; the last tile's store stays; causal, no gate, window or grouped heads.
"""

import torch

from tests.reported.comparing import relative_error


def _scores(q, k):
    s = torch.einsum("bthd,bshd->bhts", q.float(), k.float()) * q.shape[-1] ** -0.5
    return s.masked_fill(torch.ones(s.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)


def reference(q, k, v):
    return torch.einsum("bhts,bshd->bthd", _scores(q, k).softmax(-1), v.float()).to(q.dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, fixed):
        assert q.shape == k.shape and q.shape[:3] == v.shape[:3]
        p = _scores(q, k).softmax(-1)
        out = p @ v.float().transpose(1, 2)
        ctx.save_for_backward(q, k, v, p, out)
        ctx.fixed = fixed
        return out.transpose(1, 2).to(q.dtype, copy=True)

    @staticmethod
    def backward(ctx, grad):
        *inputs, p, out = ctx.saved_tensors
        q, k, v, grad = (t.float().transpose(1, 2) for t in (*inputs, grad))
        tile = max(1 << (v.shape[-1] - 1).bit_length(), 16)
        tile = tile if ctx.fixed else min(tile, 64)
        delta, dv = (out * grad).sum(-1, keepdim=True), torch.empty_like(v)
        for start in range(0, v.shape[-1], tile):
            lanes = slice(start, start + tile)
            ds = p * (grad[..., lanes] @ v[..., lanes].mT - delta) * q.shape[-1] ** -0.5
            dq, dk, dv[..., lanes] = ds @ k, ds.mT @ q, p.mT @ grad[..., lanes]
        return *(d.transpose(1, 2).to(t.dtype) for d, t in zip((dq, dk, dv), inputs)), None


def bad(q, k, v):
    return _Attention.apply(q, k, v, False)


def ok(q, k, v):
    return _Attention.apply(q, k, v, True)


def example():
    torch.manual_seed(0)
    return tuple(torch.randn(2, 32, 2, 64, requires_grad=True) for _ in range(3))


def _with_grads(f, args):
    outs = f(*args)
    outs = outs if isinstance(outs, tuple) else (outs,)
    torch.manual_seed(1)
    cotangents = [torch.randn(o.shape, dtype=o.dtype) for o in outs]
    return *outs, *torch.autograd.grad(outs, [a for a in args if torch.is_tensor(a)], cotangents)


def trigger():
    wide = (*example()[:2], torch.randn(2, 32, 2, 128, requires_grad=True))
    for args in (example(), wide):
        assert relative_error(_with_grads(ok, args), _with_grads(reference, args)) < 1e-5
    assert relative_error(_with_grads(bad, wide), _with_grads(reference, wide)) > 0.1
