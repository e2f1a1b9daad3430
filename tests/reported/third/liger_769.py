"""linkedin/Liger-Kernel#769: the fused linear JSD loss mixes the two distributions as probabilities and then takes the
logarithm. Where both underflow, the mixture's logarithm is -inf and the loss is NaN.

Chosen: the soft loss alone, chunks of 16 rows, and the trigger's input, which the report does not give.
"""

import math

import torch

from tests.reported.comparing import gradients_agree

CHUNK = 16


def reference(student, student_weight, teacher, teacher_weight, beta=0.5, temperature=1.0):
    s = (student @ student_weight.T / temperature).log_softmax(-1)
    t = (teacher @ teacher_weight.T / temperature).log_softmax(-1)
    m = torch.logaddexp(s + math.log(1 - beta), t + math.log(beta))
    return (beta * t.exp() * (t - m) + (1 - beta) * s.exp() * (s - m)).sum() / student.shape[0]


def _kernel(student, student_weight, teacher, teacher_weight, beta, temperature, fixed):
    assert 0 < beta < 1 and temperature > 0
    ws, wt = student_weight.float(), teacher_weight.float()
    total = torch.zeros(())
    for xs, xt in zip(student.float().split(CHUNK), teacher.float().split(CHUNK), strict=True):
        s, t = (xs @ ws.T / temperature).log_softmax(-1), (xt @ wt.T / temperature).log_softmax(-1)
        if fixed:
            m = torch.stack([s + math.log(1 - beta), t + math.log(beta)]).logsumexp(0)
        else:
            m = ((1 - beta) * s.exp() + beta * t.exp()).log()
        total = total + beta * (t.exp() * (t - m)).sum() + (1 - beta) * (s.exp() * (s - m)).sum()
    return (total / student.shape[0]).to(student.dtype)


def bad(student, student_weight, teacher, teacher_weight, beta=0.5, temperature=1.0):
    return _kernel(student, student_weight, teacher, teacher_weight, beta, temperature, fixed=False)


def ok(student, student_weight, teacher, teacher_weight, beta=0.5, temperature=1.0):
    return _kernel(student, student_weight, teacher, teacher_weight, beta, temperature, fixed=True)


def _inputs(spread):
    torch.manual_seed(0)
    student, teacher = (torch.randn(32, 64).bfloat16() for _ in range(2))
    student_weight, teacher_weight = ((torch.randn(256, 64) * spread / 8).bfloat16() for _ in range(2))
    return student.requires_grad_(), student_weight.requires_grad_(), teacher, teacher_weight


def example():
    return _inputs(1.0)


def trigger():
    assert gradients_agree(reference, ok, example(), 5e-3)
    args = _inputs(30.0)
    assert bad(*args).isnan()
    assert not gradients_agree(reference, bad, args, 5e-3)
    assert gradients_agree(reference, ok, args, 5e-3)
