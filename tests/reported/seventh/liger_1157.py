"""linkedin/Liger-Kernel#1157: fused linear cross entropy makes its gradients in the forward pass, and only if the
input needs one. It then saves the bias gradient whenever there is a bias, and raises on the one that was never
made.

Chosen: mean reduction and chunks of 64 rows; `ok` also makes the gradients when only the weight or the bias needs
one.
"""

import torch
import torch.nn.functional as F


def reference(x, weight, target, bias=None):
    return F.cross_entropy(F.linear(x, weight, bias), target)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, target, bias, fixed):
        train = any(ctx.needs_input_grad) if fixed else ctx.needs_input_grad[0]
        live, w = target != -100, weight.float()
        assert ((target[live] >= 0) & (target[live] < len(w))).all()
        count, total, dx = live.sum(), torch.zeros(()), torch.zeros(x.shape)
        dw = torch.zeros(w.shape) if train else None
        db = torch.zeros(len(w)) if train and bias is not None else None
        for start in range(0, len(x), 64):
            rows = slice(start, start + 64)
            part, keep, label = x[rows].float(), live[rows, None], target[rows, None].clamp(min=0).long()
            logp = F.linear(part, w, None if bias is None else bias.float()).log_softmax(-1)
            total -= torch.where(keep, logp.gather(1, label), 0).sum()
            if train:
                g = torch.where(keep, logp.exp().scatter_add(1, label, -torch.ones(label.shape)) / count, 0)
                dx[rows] = g @ w
                dw += g.T @ part
                if db is not None:
                    db += g.sum(0)
        has_db = (db if fixed else bias) is not None
        ctx.save_for_backward(dx, dw, db.detach() if has_db else None)
        return (total / count).to(x.dtype)

    @staticmethod
    def backward(ctx, up):
        dx, dw, db = (None if g is None else g * up.float() for g in ctx.saved_tensors)
        return dx, dw, None, db, None


def bad(x, weight, target, bias=None):
    return _Loss.apply(x, weight, target, bias, False)


def ok(x, weight, target, bias=None):
    return _Loss.apply(x, weight, target, bias, True)


def example():
    torch.manual_seed(0)
    x, weight, bias = (t.requires_grad_() for t in (torch.randn(128, 64), torch.randn(256, 64) / 8, torch.randn(256)))
    return x, weight, torch.randint(0, 256, (128,)), bias


def trigger():
    x, weight, target, bias = example()
    for inp, leaves in ((x, (x, weight, bias)), (x.detach(), (weight, bias))):
        got, want = ok(inp, weight, target, bias), reference(inp.double(), weight.double(), target, bias.double())
        assert torch.allclose(got.double(), want)
        for a, b in zip(torch.autograd.grad(got, leaves), torch.autograd.grad(want, leaves)):
            assert torch.allclose(a, b, atol=1e-6)
    try:
        bad(x.detach(), weight, target, bias)
    except AttributeError:
        return
    raise AssertionError("bad did not raise")
