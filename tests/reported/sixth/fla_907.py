"""fla-org/flash-linear-attention#907: the RWKV7 output correction is launched once per 65536 tokens, and masks the
global token index against the launch's own length, so no launch after the first stores anything.

Chosen: one slice per launch stands for its tiles; the buffers come from torch.empty, as upstream.
"""

import torch

LAUNCH = 65536


def reference(o, r, k, r_k, v, g):
    return (o + ((r * k * r_k).sum(-1, keepdim=True) * v).flatten(2)) * g


def _launches(tensors, r_k, fixed):
    length, acc = tensors[0].shape[1], torch.promote_types(r_k.dtype, torch.float32)
    for offset in range(0, length, LAUNCH):
        size = min(LAUNCH, length - offset)
        live = slice(offset, offset + size if fixed else size)
        yield live, [t.reshape(*t.shape[:2], *r_k.shape)[:, live].to(acc) for t in tensors]


class _Correction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, o, r, k, r_k, v, g, fixed):
        assert r.shape == k.shape == v.shape and r.shape[2:] == r_k.shape and o.shape == g.shape == r.flatten(2).shape
        ctx.save_for_backward(o, r, k, r_k, v, g)
        ctx.fixed = fixed
        out = o.new_empty(o.shape)
        for live, (bo, br, bk, bv, bg) in _launches((o, r, k, v, g), r_k, fixed):
            out[:, live] = ((bo + (br * bk * r_k).sum(-1, keepdim=True) * bv) * bg).flatten(2)
        return out

    @staticmethod
    def backward(ctx, dy):
        o, r, k, r_k, v, g = ctx.saved_tensors
        do, dr, dk, dv, dg = (t.new_empty(r.shape) for t in (o, r, k, v, g))
        drk = r.new_empty(r.shape, dtype=torch.promote_types(r.dtype, torch.float32))
        for live, (bo, br, bk, bv, bg, bdy) in _launches((o, r, k, v, g, dy), r_k, ctx.fixed):
            dot, gated = (br * bk * r_k).sum(-1, keepdim=True), bdy * bg
            ddot = (gated * bv).sum(-1, keepdim=True)
            do[:, live], dv[:, live], dg[:, live] = gated, gated * dot, bdy * (bo + dot * bv)
            dr[:, live], dk[:, live], drk[:, live] = ddot * bk * r_k, ddot * br * r_k, ddot * br * bk
        return do.flatten(2), dr, dk, drk.sum((0, 1)).to(r_k.dtype), dv, dg.flatten(2), None


def bad(o, r, k, r_k, v, g):
    return _Correction.apply(o, r, k, r_k, v, g, False)


def ok(o, r, k, r_k, v, g):
    return _Correction.apply(o, r, k, r_k, v, g, True)


def _inputs(b, t, h, d):
    flat, heads = (b, t, h * d), (b, t, h, d)
    return tuple(torch.randn(shape, requires_grad=True) for shape in (flat, heads, heads, (h, d), heads, flat))


def example():
    return _inputs(2, 64, 4, 64)


def _run(fn, args, dy, dtype=None, **options):
    args = [
        a.detach().to(dtype or a.dtype).requires_grad_(a.requires_grad) if a.is_floating_point() else a for a in args
    ]
    out = fn(*args, **options)
    return [
        t.double() for t in (out, *torch.autograd.grad(out, [a for a in args if a.requires_grad], dy.to(out.dtype)))
    ]


def trigger():
    torch.manual_seed(0)
    long = _inputs(1, LAUNCH + 16, 1, 8)
    for fn, args, right in ((ok, example(), True), (ok, long, True), (bad, long, False)):
        dy = torch.randn_like(args[0])
        pairs = zip(_run(fn, args, dy), _run(reference, args, dy, torch.float64))
        assert all((a - b).abs().max() < 1e-5 * b.abs().max() for a, b in pairs) == right
