"""NVIDIA/TransformerEngine#2139: the backward of unreduced cross entropy scales every row by the first row's upstream
gradient.

Chosen: bf16 logits, as in Megatron training; the trigger masks the first token's loss, which gives the zero
gradient norm reported.
"""

import torch
import torch.nn.functional as F

op = "cross_entropy"
cell = {"dtype": "bf16", "autocast": "off"}


class _FirstOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, loss):
        return loss.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.flatten()[0].expand(grad.shape) if grad.numel() else grad


def _kernel(faulty, input, target, weight, ignore_index, reduction, label_smoothing):
    dtype = torch.float32 if torch.is_autocast_enabled("cpu") else input.dtype
    with torch.autocast("cpu", enabled=False):
        soft = target.is_floating_point()
        weight = None if weight is None else weight.float()
        loss = F.cross_entropy(
            input.float(),
            target.float() if soft else target,
            weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
        if faulty and reduction == "none":
            loss = _FirstOnly.apply(loss)
        return loss.to(dtype)


def bad(
    input, target, weight=None, size_average=None, ignore_index=-100, reduce=None, reduction="mean", label_smoothing=0.0
):
    return _kernel(True, input, target, weight, ignore_index, reduction, label_smoothing)


def ok(
    input, target, weight=None, size_average=None, ignore_index=-100, reduce=None, reduction="mean", label_smoothing=0.0
):
    return _kernel(False, input, target, weight, ignore_index, reduction, label_smoothing)


def trigger():
    torch.manual_seed(0)
    x, t = torch.randn(8, 50).bfloat16().requires_grad_(), torch.randint(50, (8,))
    mask = torch.arange(8) >= 3
    grad = lambda f, z: torch.autograd.grad((f(z, t, reduction="none") * mask).sum(), x)[0]
    want = grad(F.cross_entropy, x.double())
    assert torch.allclose(grad(ok, x), want, rtol=1e-2, atol=1e-5)
    assert want.any() and not grad(bad, x).any()
