"""linkedin/Liger-Kernel#1298: fused linear cross entropy sums its gradients over tokens in the forward pass, and the
backward scales them by one loaded scalar. With reduction="none", every token gets the first token's upstream gradient.

Chosen: only reduction="none", with a bias; both versions recompute the chunks in the backward pass.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import worst_error


def reference(x, weight, bias, target):
    return F.cross_entropy(F.linear(x, weight, bias), target, reduction="none")


def _chunks(x, weight, bias, target):
    per_hidden = -(-weight.shape[0] // x.shape[1])
    size = 1 << (max(1, -(-len(x) // per_hidden)) - 1).bit_length()
    for start in range(0, len(x), size):
        rows = slice(start, start + size)
        logp = F.linear(x[rows].float(), weight.float(), bias.float()).log_softmax(-1)
        yield rows, logp, target[rows, None].clamp(min=0), target[rows, None] != -100


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, target, fixed):
        assert x.ndim == 2 and ((target == -100) | (target >= 0) & (target < len(weight))).all()
        ctx.save_for_backward(x, weight, bias, target)
        ctx.fixed = fixed
        loss = x.new_empty(len(x))
        for rows, logp, label, live in _chunks(x, weight, bias, target):
            loss[rows] = torch.where(live, -logp.gather(1, label), 0)[:, 0]
        return loss

    @staticmethod
    def backward(ctx, grad):
        x, weight, bias, target = ctx.saved_tensors
        dx, dw, db = (torch.zeros_like(t, dtype=torch.float32) for t in (x, weight, bias))
        for rows, logp, label, live in _chunks(x, weight, bias, target):
            d = torch.where(live, logp.exp().scatter_add(1, label, -live.float()), 0)
            d = d * (grad[rows, None] if ctx.fixed else grad[0]).float()
            dx[rows] = d @ weight.float()
            dw += d.T @ x[rows].float()
            db += d.sum(0)
        return dx.to(x.dtype), dw.to(weight.dtype), db.to(bias.dtype), None, None


def bad(x, weight, bias, target):
    return _Loss.apply(x, weight, bias, target, False)


def ok(x, weight, bias, target):
    return _Loss.apply(x, weight, bias, target, True)


def example():
    torch.manual_seed(0)
    floats = torch.randn(32, 64), torch.randn(256, 64) / 8, torch.randn(256)
    return *(t.requires_grad_() for t in floats), torch.randint(256, (32,))


def trigger():
    assert worst_error(reference, ok, example(), torch.ones(32)) < 1e-5
    assert worst_error(reference, bad, example(), torch.ones(32)) < 1e-5
    assert worst_error(reference, ok, example(), torch.rand(32)) < 1e-5
    assert worst_error(reference, bad, example(), torch.rand(32)) > 0.1
