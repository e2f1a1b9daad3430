"""fla-org/flash-linear-attention#48: the backward of chunked RWKV6 converted the initial state's gradient to the
query's type even when no initial state was given, and raised AttributeError on None.

Chosen: heads before time; log-space decays; chunks of 16; a scale of 1; only the output is returned; the example
passes an initial state. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error


def reference(r, k, v, w, u, initial_state=None):
    state = torch.zeros(*k.shape[:2], k.shape[3], v.shape[3]) if initial_state is None else initial_state.float()
    outs = []
    for rt, kt, vt, wt in zip(*(t.float().unbind(2) for t in (r, k, v, w))):
        kv = kt[..., None] * vt[..., None, :]
        outs.append((rt[..., None] * (state + u.float()[..., None] * kv)).sum(-2))
        state = state * wt.exp()[..., None] + kv
    return torch.stack(outs, 2).to(v.dtype)


def _chunks(r, k, v, w, u, state=None):
    if state is None:
        state = torch.zeros(*k.shape[:2], k.shape[3], v.shape[3])
    outs = []
    for rc, kc, vc, wc in zip(*(t.split(16, 2) for t in (r, k, v, w))):
        wc = wc.transpose(2, 3)
        # Row t holds the decay from just after token s to just before token t; the extra row is the chunk's end.
        within = wc[..., None].expand(*wc.shape, wc.shape[-1]).tril(-1).cumsum(-2).exp().tril()
        within = torch.nn.functional.pad(within, (0, 0, 1, 0))
        carried = torch.nn.functional.pad(wc.cumsum(-1), (1, 0)).exp()
        scores = (rc.transpose(2, 3)[..., None] * kc.transpose(2, 3)[..., None, :] * within[..., :-1, :]).sum(2)
        bonus = (rc * u[:, None] * kc).sum(-1, keepdim=True) * vc
        outs.append(scores @ vc + bonus + (rc * carried[..., :-1].transpose(2, 3)) @ state)
        state = state * carried[..., -1:] + (kc.transpose(2, 3) * within[..., -1, :]) @ vc
    return torch.cat(outs, 2)


class _RWKV6(torch.autograd.Function):
    @staticmethod
    def forward(ctx, r, k, v, w, u, initial_state, fixed):
        assert r.shape == k.shape == w.shape and u.shape == (k.shape[1], k.shape[3])
        given = [t for t in (r, k, v, w, u, initial_state) if t is not None]
        ctx.save_for_backward(*given)
        ctx.fixed = fixed
        return _chunks(*(t.float() for t in given)).to(v.dtype)

    @staticmethod
    def backward(ctx, dout):
        saved = ctx.saved_tensors
        with torch.enable_grad():
            wide = [t.detach().float().requires_grad_() for t in saved]
            grads = torch.autograd.grad(_chunks(*wide), wide, dout.float())
        dstate = grads[5] if len(grads) == 6 else None
        if dstate is not None or not ctx.fixed:
            dstate = dstate.to(saved[-1].dtype)
        return *(d.to(t.dtype) for d, t in zip(grads[:5], saved)), dstate, None


def _kernel(r, k, v, w, u, initial_state, fixed):
    return _RWKV6.apply(r, k, v, w, u, initial_state, fixed)


def bad(r, k, v, w, u, initial_state=None):
    return _kernel(r, k, v, w, u, initial_state, False)


def ok(r, k, v, w, u, initial_state=None):
    return _kernel(r, k, v, w, u, initial_state, True)


def example():
    torch.manual_seed(0)
    r, k, v, w = (torch.randn(2, 2, 32, 16) for _ in range(4))
    args = r, k, v, torch.nn.functional.logsigmoid(w), torch.randn(2, 16), torch.randn(2, 2, 16, 16)
    return tuple(t.requires_grad_() for t in args)


def _results(function, args):
    """The outputs and their gradients under seeded cotangents."""
    torch.manual_seed(1)
    outs = function(*args)
    outs = outs if isinstance(outs, tuple) else (outs,)
    leaves = [a for a in args if torch.is_tensor(a) and a.requires_grad]
    return *outs, *torch.autograd.grad(outs, leaves, [torch.randn(o.shape).to(o.dtype) for o in outs])


def trigger():
    assert relative_error(_results(ok, example()), _results(reference, example())) < 1e-5
    args = example()[:5]
    assert relative_error(_results(ok, args), _results(reference, args)) < 1e-5
    try:
        _results(bad, args)
    except AttributeError:
        return
    raise AssertionError("the faulty twin ran its backward without an initial state")
