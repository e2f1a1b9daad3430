"""pytorch/pytorch#63806: embedding's sorting backward reads non-contiguous indices as if they were contiguous.

The threshold for that path (over 3072 indices) and the expanded 7 x 512 input are from my memory of the source
and its test. Reads past the storage give index 0 here.
"""

import torch
import torch.nn.functional as F

cell = {"dtype": "fp32", "autocast": "off"}


def reference(weight, indices):
    return weight[indices]


def example(vocab=32, width=16, batch=4, length=16):
    return torch.randn(vocab, width, requires_grad=True), torch.randint(vocab, (batch, length))


def ok(weight, indices):
    with torch.autocast("cpu", enabled=False):
        return F.embedding(indices, weight.float()).to(weight.dtype)


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, indices):
        ctx.save_for_backward(weight, indices)
        return ok(weight, indices)

    @staticmethod
    def backward(ctx, grad):
        weight, indices = ctx.saved_tensors
        count, flat = indices.numel(), indices.reshape(-1)
        if count > 3072:
            held = indices.untyped_storage().nbytes() // indices.element_size() - indices.storage_offset()
            flat = F.pad(indices.as_strided((min(count, held),), (1,)), (0, max(0, count - held))) % len(weight)
        total = torch.zeros(weight.shape).index_add(0, flat, grad.float().reshape(count, weight.shape[1]))
        return total.to(weight.dtype), None


def bad(weight, indices):
    return Kernel.apply(weight, indices)


def trigger():
    torch.manual_seed(0)
    weight, indices = torch.randn(4, 3, requires_grad=True), torch.randint(4, (1, 512)).expand(7, 512)
    want, good, wrong = (torch.autograd.grad(f(weight, indices).sum(), weight)[0] for f in (reference, ok, bad))
    assert torch.equal(good, want)
    assert (wrong - want).abs().max() > 100
