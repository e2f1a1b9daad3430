"""fla-org/flash-linear-attention#863: in the backward of the gated delta rule's WY representation, only the gated
branch set dk and added the keys' share of dbeta. Without a gate, the kernel stored a variable that it had never set.

Chosen: one chunk per row of the batch, heads folded into the batch; g is the cumulative natural log of the decay; the
unset variable raises UnboundLocalError, which stands for the failed compilation.
"""

import torch

from tests.reported.comparing import raises_a, relative_error


def _system(k, beta, g):
    """The decay between tokens, and the strictly lower triangle of the chunk's linear system."""
    decay = (g[:, :, None] - g[:, None]).tril(-1).exp().tril(-1)
    return decay, beta[..., None] * (k @ k.mT) * decay


def reference(k, v, beta, g=None):
    gate, keys, b = torch.zeros(beta.shape) if g is None else g.float(), k.float(), beta.float()
    sides = torch.cat([keys * gate.exp()[..., None], v.float()], -1) * b[..., None]
    solved = torch.linalg.solve_triangular(_system(keys, b, gate)[1], sides, upper=False, unitriangular=True)
    return solved[..., : k.shape[-1]].to(k.dtype), solved[..., k.shape[-1] :].to(v.dtype)


class _WY(torch.autograd.Function):
    @staticmethod
    def forward(ctx, k, v, beta, g, fixed):
        assert k.shape[:2] == v.shape[:2] == beta.shape and k.shape[1] <= 64
        gate, keys, values, b = torch.zeros(beta.shape) if g is None else g.float(), k.float(), v.float(), beta.float()
        decay, lower = _system(keys, b, gate)
        a = torch.linalg.solve_triangular(
            lower, torch.eye(k.shape[1]).expand_as(lower), upper=False, unitriangular=True
        )
        ctx.save_for_backward(keys, values, b[..., None], gate.exp()[..., None], decay, lower, a)
        ctx.gated, ctx.fixed = g is not None, fixed
        return (a @ (keys * (b * gate.exp())[..., None])).to(k.dtype), (a @ (values * b[..., None])).to(v.dtype)

    @staticmethod
    def backward(ctx, dw, du):
        k, v, b, e, decay, lower, a = ctx.saved_tensors
        dkb, dvb = a.mT @ dw.float(), a.mT @ du.float()
        db, dg = (dvb * v).sum(-1), None
        dlower = -(dkb @ (a @ (k * b * e)).mT + dvb @ (a @ (v * b)).mT).tril(-1)
        if ctx.gated:
            dk, db = dkb * b * e, db + (dkb * k * e).sum(-1)
            dg = (dk * k).sum(-1) + (dlower * lower).sum(2) - (dlower * lower).sum(1)
        elif ctx.fixed:
            dk, db = dkb * b, db + (dkb * k).sum(-1)
        dgram = dlower * decay
        return dk + dgram @ k * b + dgram.mT @ (k * b), dvb * b, db + (dgram @ k * k).sum(-1), dg, None


def bad(k, v, beta, g=None):
    return _WY.apply(k, v, beta, g, False)


def ok(k, v, beta, g=None):
    return _WY.apply(k, v, beta, g, True)


def example():
    torch.manual_seed(0)
    k, g = torch.nn.functional.normalize(torch.randn(4, 16, 32), dim=-1), -torch.rand(4, 16).cumsum(1) / 8
    return tuple(t.requires_grad_() for t in (k, torch.randn(4, 16, 32), torch.rand(4, 16), g))


def _with_grads(f, args):
    outs = f(*args)
    outs = outs if isinstance(outs, tuple) else (outs,)
    torch.manual_seed(1)
    cotangents = [torch.randn(o.shape, dtype=o.dtype) for o in outs]
    return *outs, *torch.autograd.grad(outs, [a for a in args if torch.is_tensor(a)], cotangents)


def trigger():
    for args in (example(), example()[:3]):
        assert relative_error(_with_grads(ok, args), _with_grads(reference, args)) < 1e-5
    assert raises_a(UnboundLocalError, _with_grads, bad, example()[:3])
