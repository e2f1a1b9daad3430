"""fla-org/flash-linear-attention#459: the fused recurrent backward of simple GLA left the final state's gradient out of
the gate's gradient.

Chosen: the missing term is the product of the final state and its gradient, which every time step is owed; the scan is
written in its parallel form; no initial state. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error


def reference(q, k, v, g):
    state, outs = torch.zeros(q.shape[0], q.shape[2], q.shape[3], v.shape[3]), []
    for qt, kt, vt, gt in zip(*(t.float().unbind(1) for t in (q, k, v, g))):
        state = state * gt.exp()[..., None, None] + kt[..., None] * vt[..., None, :]
        outs.append((qt[..., None] * state).sum(-2) * q.shape[-1] ** -0.5)
    return torch.stack(outs, 1).to(v.dtype), state


def _scan(q, k, v, g):
    length = q.shape[1]
    decay = g.transpose(1, 2)[..., None].expand(-1, -1, -1, length).tril(-1).cumsum(-2).exp().tril()
    scores = torch.einsum("bthk,bshk->bhts", q, k) * decay * q.shape[-1] ** -0.5
    state = torch.einsum("bshk,bshv->bhkv", k * decay[:, :, -1].transpose(1, 2)[..., None], v)
    return torch.einsum("bhts,bshv->bthv", scores, v), state


class _SimpleGLA(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, g, fixed):
        assert q.shape == k.shape and q.shape[:3] == v.shape[:3] == g.shape
        ctx.save_for_backward(q, k, v, g)
        ctx.fixed = fixed
        out, state = _scan(q.float(), k.float(), v.float(), g.float())
        return out.to(v.dtype), state

    @staticmethod
    def backward(ctx, dout, dstate):
        saved = ctx.saved_tensors
        with torch.enable_grad():
            wide = [t.detach().float().requires_grad_() for t in saved]
            out, state = _scan(*wide)
            dq, dk, dv, dg = torch.autograd.grad((out, state), wide, (dout.float(), dstate))
        if not ctx.fixed:
            dg = dg - (state * dstate).sum((-1, -2))[:, None]
        return *(d.to(t.dtype) for d, t in zip((dq, dk, dv, dg), saved)), None


def _kernel(q, k, v, g, fixed):
    return _SimpleGLA.apply(q, k, v, g, fixed)


def bad(q, k, v, g):
    return _kernel(q, k, v, g, False)


def ok(q, k, v, g):
    return _kernel(q, k, v, g, True)


def example():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 32, 2, 16).requires_grad_() for _ in range(3))
    return q, k, v, torch.nn.functional.logsigmoid(torch.randn(2, 32, 2)).requires_grad_()


def _results(function, args):
    """The outputs and their gradients under seeded cotangents."""
    torch.manual_seed(1)
    outs = function(*args)
    outs = outs if isinstance(outs, tuple) else (outs,)
    leaves = [a for a in args if torch.is_tensor(a) and a.requires_grad]
    return *outs, *torch.autograd.grad(outs, leaves, [torch.randn(o.shape).to(o.dtype) for o in outs])


def trigger():
    want = _results(reference, example())
    assert relative_error(_results(ok, example()), want) < 1e-5
    assert relative_error(_results(bad, example())[-1], want[-1]) > 0.1
