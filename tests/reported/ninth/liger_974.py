"""linkedin/Liger-Kernel#974: the chunked JSD distillation loss takes ignore_index but never applies it to the soft
loss, and it averages both losses over all the tokens, ignored or not.

Chosen: no biases; hard and soft losses weigh a half each, as do the two sides of the divergence; temperature 1; chunks
of 1024 tokens; autograd supplies the backward.
"""

import math

import torch
from torch.nn.functional import cross_entropy

CHUNK = 1024


def reference(student, student_weight, teacher, teacher_weight, target, ignore_index=-100):
    keep = target != ignore_index
    s = (student[keep] @ student_weight.T).log_softmax(-1)
    t = (teacher[keep] @ teacher_weight.T).log_softmax(-1).detach()
    middle = torch.logaddexp(s, t) - math.log(2)
    soft = (s.exp() * (s - middle) + t.exp() * (t - middle)).sum() / 2
    hard = -s.gather(1, target[keep, None]).sum()
    return (hard + soft) / 2 / max(len(s), 1)


def _kernel(student, student_weight, teacher, teacher_weight, target, ignore_index, fixed):
    assert student.ndim == teacher.ndim == 2 and target.shape == (len(student),) == (len(teacher),)
    assert len(target) > 0 and len(student_weight) == len(teacher_weight)
    assert ((target == ignore_index) | ((target >= 0) & (target < len(student_weight)))).all()
    counted = target != ignore_index if fixed else torch.ones_like(target, dtype=torch.bool)
    ws, wt, total = student_weight.float(), teacher_weight.detach().float(), 0
    for start in range(0, len(target), CHUNK):
        rows = torch.arange(start, min(start + CHUNK, len(target)))
        rows = rows[counted[rows]]
        logits = student[rows].float() @ ws.T
        s, t = logits.log_softmax(-1), (teacher[rows].detach().float() @ wt.T).log_softmax(-1)
        middle = torch.logaddexp(s, t) - math.log(2)
        soft = (s.exp() * (s - middle) + t.exp() * (t - middle)).sum() / 2
        total = total + soft + cross_entropy(logits, target[rows], ignore_index=ignore_index, reduction="sum")
    return (total / 2 / counted.sum().clamp(min=1)).to(student.dtype)


def bad(student, student_weight, teacher, teacher_weight, target, ignore_index=-100):
    return _kernel(student, student_weight, teacher, teacher_weight, target, ignore_index, fixed=False)


def ok(student, student_weight, teacher, teacher_weight, target, ignore_index=-100):
    return _kernel(student, student_weight, teacher, teacher_weight, target, ignore_index, fixed=True)


def example():
    torch.manual_seed(0)
    student = torch.randn(32, 32, requires_grad=True)
    student_weight = (torch.randn(128, 32) * 0.1).requires_grad_()
    return student, student_weight, torch.randn(32, 64), torch.randn(128, 64) * 0.1, torch.randint(128, (32,))


def _right(kernel, args):
    wide = [a.detach().double().requires_grad_(a.requires_grad) if a.is_floating_point() else a for a in args]
    got, want = kernel(*args), reference(*wide)
    upstream = torch.randn_like(got)
    got = got, *torch.autograd.grad(got, [a for a in args if a.requires_grad], upstream)
    want = want, *torch.autograd.grad(want, [a for a in wide if a.requires_grad], upstream.double())
    return all(torch.allclose(a.double(), b, rtol=1e-4, atol=1e-4) for a, b in zip(got, want, strict=True))


def trigger():
    assert _right(ok, example())
    args = example()
    args[-1][:12] = -100
    assert _right(ok, args)
    assert not _right(bad, args)
