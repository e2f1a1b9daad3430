"""linkedin/Liger-Kernel#1432: the fused linear Jensen-Shannon loss had gradients wrong by up to about a fifth in
bfloat16. The projections were stored in the input type and only then cast to float32, so the logits were already
rounded. The loss hardly moves, but the gradient is a difference of close quantities and magnifies the rounding.

Chosen: no labels; everything after the logits stays in float32 in both versions; the report's input is cut to 64 tokens
and 1000 classes at the same hidden size; the example is uniform, as the earlier tests are said to have been. Rests on
the text alone, that of the report and of its fixes (#1433, #1438, #1446).
"""

import math

import torch

from tests.reported.comparing import relative_error

CHUNK = 16


def reference(student, student_weight, teacher, teacher_weight, beta=0.5, temperature=1.0):
    log_s = (student.float() @ student_weight.float().T / temperature).log_softmax(-1)
    log_t = (teacher.float() @ teacher_weight.float().T / temperature).log_softmax(-1).detach()
    log_m = torch.logaddexp(log_t + math.log(beta), log_s + math.log(1 - beta))
    terms = beta * log_t.exp() * (log_t - log_m) + (1 - beta) * log_s.exp() * (log_s - log_m)
    return terms.sum() / len(student)


class _LinearJSD(torch.autograd.Function):
    @staticmethod
    def forward(ctx, student, student_weight, teacher, teacher_weight, beta, temperature, fixed):
        assert student.dim() == teacher.dim() == 2 and len(student) == len(teacher) >= 1
        assert len(student_weight) == len(teacher_weight) and 0 < beta < 1 and temperature > 0
        assert student.dtype == student_weight.dtype and teacher.dtype == teacher_weight.dtype
        ws, wt, n = student_weight.float(), teacher_weight.float(), len(student)

        def log_probs(x, weight):
            logits = x.float() @ weight.T
            if not fixed:
                logits = logits.to(x.dtype).float()
            return (logits / temperature).log_softmax(-1)

        loss, dx, dw = torch.zeros(()), torch.empty(student.shape), torch.zeros(ws.shape)
        for start in range(0, n, CHUNK):
            rows = slice(start, start + CHUNK)
            log_s, log_t = log_probs(student[rows], ws), log_probs(teacher[rows], wt)
            log_m = torch.logaddexp(log_t + math.log(beta), log_s + math.log(1 - beta))
            student_part = (1 - beta) * log_s.exp() * (log_s - log_m) / n
            loss += (student_part + beta * log_t.exp() * (log_t - log_m) / n).sum()
            dlogits = (student_part - log_s.exp() * student_part.sum(-1, keepdim=True)) / temperature
            dx[rows] = dlogits @ ws
            dw += dlogits.T @ student[rows].float()
        ctx.save_for_backward(dx, dw)
        ctx.dtype = student.dtype
        return loss

    @staticmethod
    def backward(ctx, dloss):
        dx, dw = ctx.saved_tensors
        return (dx * dloss).to(ctx.dtype), (dw * dloss).to(ctx.dtype), None, None, None, None, None


def bad(student, student_weight, teacher, teacher_weight, beta=0.5, temperature=1.0):
    return _LinearJSD.apply(student, student_weight, teacher, teacher_weight, beta, temperature, False)


def ok(student, student_weight, teacher, teacher_weight, beta=0.5, temperature=1.0):
    return _LinearJSD.apply(student, student_weight, teacher, teacher_weight, beta, temperature, True)


def _inputs(draw, tokens, hidden, classes):
    torch.manual_seed(0)
    student, weight, teacher, teacher_weight = (draw(n, hidden).bfloat16() for n in (tokens, classes) * 2)
    return student.requires_grad_(), weight.requires_grad_(), teacher, teacher_weight


def example():
    return _inputs(torch.rand, 32, 64, 256)


def _with_grads(fn, args, **options):
    args = [a.detach().clone().requires_grad_(a.requires_grad) for a in args]
    out = fn(*args, **options)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(7)).to(out.dtype)
    return (out, *torch.autograd.grad(out, [a for a in args if a.requires_grad], upstream))


def trigger():
    assert relative_error(_with_grads(ok, example()), _with_grads(reference, example())) < 1e-2
    args = _inputs(torch.randn, 64, 1024, 1000)
    want = _with_grads(reference, args)
    assert relative_error(_with_grads(ok, args), want) < 1e-2
    assert relative_error(_with_grads(bad, args)[1:], want[1:]) > 4e-2
