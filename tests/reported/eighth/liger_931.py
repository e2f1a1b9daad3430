"""linkedin/Liger-Kernel#931 (for #930): fused linear cross entropy sets its weight and bias gradient buffers only when
the input needs a gradient, and otherwise raises on the unset names.

Chosen: the fault is as the fix shows it; mean reduction, in chunks of 32 tokens; the fixed kernel also keeps the
buffers when only the weight or the bias needs a gradient, which goes further than the fix.
"""

import torch
import torch.nn.functional as F

CHUNK = 32


def reference(x, weight, target, bias=None, ignore_index=-100):
    total = F.cross_entropy(F.linear(x, weight, bias), target, ignore_index=ignore_index, reduction="sum")
    return total / (target != ignore_index).sum().clamp(min=1)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, target, bias, ignore_index, fixed):
        training = any(ctx.needs_input_grad) if fixed else x.requires_grad
        dx = torch.zeros(x.shape, dtype=torch.float32)
        if training:
            dweight = torch.zeros(weight.shape, dtype=torch.float32)
            dbias = None if bias is None else torch.zeros(bias.shape, dtype=torch.float32)
        elif fixed:
            dweight = dbias = None
        live = target != ignore_index
        count, loss = live.sum().clamp(min=1), torch.zeros((), dtype=torch.float32)
        for rows in live.nonzero()[:, 0].split(CHUNK):
            logits = F.linear(x[rows].float(), weight.float(), None if bias is None else bias.float())
            logp, picked = logits.log_softmax(-1), (torch.arange(len(rows)), target[rows])
            loss -= logp[picked].sum() / count
            if training:
                dlogits = logp.exp()
                dlogits[picked] -= 1
                dlogits /= count
                dx[rows] = dlogits @ weight.float()
                dweight += dlogits.T @ x[rows].float()
                if dbias is not None:
                    dbias += dlogits.sum(0)
        ctx.save_for_backward(dx, dweight, dbias)
        return loss.to(x.dtype)

    @staticmethod
    def backward(ctx, upstream):
        dx, dweight, dbias = (None if t is None else t * upstream for t in ctx.saved_tensors)
        return dx, dweight, None, dbias, None, None


def _kernel(x, weight, target, bias, ignore_index, fixed):
    assert x.dim() == 2 and target.shape == x.shape[:1] and weight.shape[1] == x.shape[1]
    assert ((target == ignore_index) | ((target >= 0) & (target < len(weight)))).all()
    return _Loss.apply(x, weight, target, bias, ignore_index, fixed)


def bad(x, weight, target, bias=None, ignore_index=-100):
    return _kernel(x, weight, target, bias, ignore_index, fixed=False)


def ok(x, weight, target, bias=None, ignore_index=-100):
    return _kernel(x, weight, target, bias, ignore_index, fixed=True)


def example():
    torch.manual_seed(0)
    x, weight, bias = (t.requires_grad_() for t in (torch.randn(64, 32), torch.randn(100, 32) / 8, torch.randn(100)))
    return x, weight, torch.randint(100, (64,)), bias


def _right(kernel, args):
    wide = [a.detach().double().requires_grad_(a.requires_grad) if a.is_floating_point() else a for a in args]
    got, want = kernel(*args), reference(*wide)
    upstream = torch.randn_like(got)
    got = (got, *torch.autograd.grad(got, [a for a in args if a.requires_grad], upstream))
    want = (want, *torch.autograd.grad(want, [a for a in wide if a.requires_grad], upstream.double()))
    return all(torch.allclose(a.double(), b, rtol=1e-4, atol=1e-4) for a, b in zip(got, want))


def trigger():
    assert _right(ok, example())
    x, *rest = example()
    args = (x.detach(), *rest)  # hidden states as evaluation gives them
    assert _right(ok, args)
    raised = False
    try:
        with torch.no_grad():
            bad(*args)
    except UnboundLocalError:
        raised = True
    assert raised
