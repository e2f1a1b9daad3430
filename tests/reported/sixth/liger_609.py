"""linkedin/Liger-Kernel#609: the chunked fused linear JSD never hands beta to the per-chunk loss, which uses its
default of 0.5 whatever the caller asked for.

Chosen: the soft loss only, with no temperature or bias; 0 < beta < 1; the mixture is formed in log space;
the per-chunk gradient is written out instead of derived by torch.func.
"""

import math

import torch

CHUNK = 1024


def reference(x, weight, teacher_x, teacher_weight, beta=0.5):
    q, p = (x @ weight.T).log_softmax(-1), (teacher_x @ teacher_weight.T).detach().log_softmax(-1)
    m = torch.logaddexp(q + math.log(1 - beta), p + math.log(beta))
    return (beta * p.exp() * (p - m) + (1 - beta) * q.exp() * (q - m)).sum(-1).mean()


class _Jsd(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, teacher_x, teacher_weight, beta, fixed):
        assert 0 < beta < 1 and len(x) == len(teacher_x) > 0 and len(weight) == len(teacher_weight)
        beta = beta if fixed else 0.5
        acc = torch.promote_types(x.dtype, torch.float32)
        w, tw = weight.to(acc), teacher_weight.to(acc)
        loss, dx, dw = w.new_zeros(()), [], torch.zeros_like(w)
        for rows, teacher_rows in zip(x.to(acc).split(CHUNK), teacher_x.to(acc).split(CHUNK)):
            q, p = (rows @ w.T).log_softmax(-1), (teacher_rows @ tw.T).log_softmax(-1)
            m = torch.logaddexp(q + math.log(1 - beta), p + math.log(beta))
            student = (1 - beta) * q.exp() * (q - m)
            loss += (beta * p.exp() * (p - m) + student).sum() / len(x)
            dlogits = (student - q.exp() * student.sum(-1, keepdim=True)) / len(x)
            dx.append(dlogits @ w)
            dw += dlogits.T @ rows
        ctx.save_for_backward(torch.cat(dx), dw)
        return loss.to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        dx, dw = ctx.saved_tensors
        return (dx * dy).to(dy.dtype), (dw * dy).to(dy.dtype), None, None, None, None


def bad(x, weight, teacher_x, teacher_weight, beta=0.5):
    return _Jsd.apply(x, weight, teacher_x, teacher_weight, beta, False)


def ok(x, weight, teacher_x, teacher_weight, beta=0.5):
    return _Jsd.apply(x, weight, teacher_x, teacher_weight, beta, True)


def example():
    student = torch.randn(32, 32, requires_grad=True), (torch.randn(128, 32) / 32**0.5).requires_grad_()
    return *student, torch.randn(32, 64), torch.randn(128, 64) / 8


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
    args, dy = example(), torch.tensor(1.0)
    for fn, beta, right in ((ok, 0.5, True), (ok, 0.8, True), (bad, 0.8, False)):
        pairs = zip(_run(fn, args, dy, beta=beta), _run(reference, args, dy, torch.float64, beta=beta))
        assert all(torch.allclose(a, b, atol=1e-6, rtol=1e-4) for a, b in pairs) == right
