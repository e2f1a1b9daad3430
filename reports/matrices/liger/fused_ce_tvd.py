"""Each row's cross-entropy, and its total variation distance from a teacher. Both are given as logits."""

import torch


def reference(student, teacher, target):
    student, teacher = (each.to(torch.promote_types(each.dtype, torch.float32)) for each in (student, teacher))
    distance = (student.softmax(-1) - teacher.softmax(-1)).abs().sum(-1) / 2
    return torch.nn.functional.cross_entropy(student, target, reduction="none"), distance


def example(rows=2, width=40):
    return torch.randn(rows, width, requires_grad=True), torch.randn(rows, width), torch.randint(width, (rows,))
