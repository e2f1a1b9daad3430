"""The Jensen-Shannon divergence of two sets of log-probabilities, as a mean over the rows."""

import math

import torch


def reference(student, teacher):
    student, teacher = (each.to(torch.promote_types(each.dtype, torch.float32)) for each in (student, teacher))
    mixture = torch.logaddexp(student, teacher) - math.log(2)
    return sum((each.exp() * (each - mixture)).sum() for each in (student, teacher)) / (2 * len(student))


def example(rows=3, width=40):
    student, teacher = torch.randn(2, rows, width).log_softmax(-1)
    return student.clone().requires_grad_(), teacher.clone()
