"""pytorch/pytorch#26302: embedding's backward for many indices ignores padding_idx, so the padding row gets a
gradient.

The threshold of 768 indices is from #28716, a report of the same fault.
"""

import torch
import torch.nn.functional as F

kwargs = {"padding_idx": 0}
cell = {"dtype": "fp32", "autocast": "off"}


def reference(weight, indices, padding_idx=0):
    return F.embedding(indices, weight, padding_idx)


def example(vocab=32, width=16, batch=4, length=16):
    return torch.randn(vocab, width, requires_grad=True), torch.randint(vocab, (batch, length))


def ok(weight, indices, padding_idx=0):
    with torch.autocast("cpu", enabled=False):
        return F.embedding(indices, weight.float(), padding_idx).to(weight.dtype)


def bad(weight, indices, padding_idx=0):
    return ok(weight, indices, padding_idx if indices.numel() <= 768 else None)


def trigger():
    torch.manual_seed(0)
    weight, indices = torch.randn(10, 5, requires_grad=True), torch.randint(10, (256, 3, 7))
    want, good, wrong = (torch.autograd.grad(f(weight, indices).sum(), weight)[0] for f in (reference, ok, bad))
    assert torch.equal(good, want) and not good[0].any()
    assert wrong[0].min() > 100
