"""fla-org/flash-linear-attention#6: in the chunked backward of simple GLA, the part of the value gradient that comes
through the carried state lacks the gate's decay from the token to the end of its chunk.

Chosen: heads first; chunks of 64, the last of which may be short; natural-log gates; only the state update has a
written backward, and autograd supplies the rest.
"""

import torch

CHUNK = 64


def reference(q, k, v, g):
    state, out = q.new_zeros(*q.shape[:2], q.shape[-1], v.shape[-1]), []
    for t in range(q.shape[2]):
        state = state * g[:, :, t, None, None].exp() + k[:, :, t, :, None] * v[:, :, t, None, :]
        out.append(q[:, :, t, None] @ state * q.shape[-1] ** -0.5)
    return torch.cat(out, 2)


class _Update(torch.autograd.Function):
    @staticmethod
    def forward(ctx, k, v, decay, fixed):
        ctx.save_for_backward(k, v, decay)
        ctx.fixed = fixed
        return (k * decay).mT @ v

    @staticmethod
    def backward(ctx, dstate):
        k, v, decay = ctx.saved_tensors
        dk, dv = v @ dstate.mT, k @ dstate
        return dk * decay, dv * decay if ctx.fixed else dv, (dk * k).sum(-1, keepdim=True), None


def _kernel(q, k, v, g, fixed):
    assert q.ndim == 4 and q.shape == k.shape and q.shape[:3] == v.shape[:3] == g.shape and q.shape[2] > 0
    assert (g <= 0).all(), "the gates are logarithms of decays"
    state, out = torch.zeros(*q.shape[:2], q.shape[-1], v.shape[-1]), []
    for qc, kc, vc, gc in zip(*(a.float().split(CHUNK, 2) for a in (q, k, v, g)), strict=True):
        decay = gc[..., None].expand(*gc.shape, gc.shape[-1]).tril(-1).cumsum(-2).exp().tril()
        entry = gc.cumsum(-1).exp()[..., None]
        out.append((qc @ kc.mT * decay) @ vc + qc * entry @ state)
        state = state * entry[:, :, -1:] + _Update.apply(kc, vc, decay[:, :, -1, :, None], fixed)
    return (torch.cat(out, 2) * q.shape[-1] ** -0.5).to(v.dtype)


def bad(q, k, v, g):
    return _kernel(q, k, v, g, fixed=False)


def ok(q, k, v, g):
    return _kernel(q, k, v, g, fixed=True)


def example():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 2, 128, 32, requires_grad=True) for _ in range(3))
    return q, k, v, torch.nn.functional.logsigmoid(torch.randn(2, 2, 128)).requires_grad_()


def _right(kernel, args):
    wide = [a.detach().double().requires_grad_(a.requires_grad) if a.is_floating_point() else a for a in args]
    got, want = kernel(*args), reference(*wide)
    upstream = torch.randn_like(got)
    got = got, *torch.autograd.grad(got, [a for a in args if a.requires_grad], upstream)
    want = want, *torch.autograd.grad(want, [a for a in wide if a.requires_grad], upstream.double())
    return all(torch.allclose(a.double(), b, rtol=1e-3, atol=1e-3) for a, b in zip(got, want, strict=True))


def trigger():
    assert _right(ok, example())
    q, k, v = (torch.randn(1, 2, 150, 16, requires_grad=True) for _ in range(3))
    args = q, k, v, (-0.1 * torch.rand(1, 2, 150)).requires_grad_()
    assert _right(ok, args)
    assert not _right(bad, args)
