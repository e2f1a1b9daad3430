"""fetchai/ledger#1580: cross entropy averages the loss over the batch, but its backward leaves out the division by the
batch size.

Chosen: the first of the fix's two faults, moved onto PyTorch's logits and class indices.
"""

import torch
import torch.nn.functional as F

op = "cross_entropy"
cell = {"dtype": "fp32", "autocast": "off"}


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
        if faulty and reduction == "mean" and loss.requires_grad:
            batch = input.numel() // input.shape[min(1, input.dim() - 1)]
            loss = loss.clone()
            loss.grad_fn.register_hook(lambda grads, _: (grads[0] * batch,))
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
    x, t = torch.randn(8, 5, requires_grad=True), torch.randint(5, (8,))
    grad = lambda f: torch.autograd.grad(f(x, t), x)[0]
    assert torch.allclose(bad(x, t), F.cross_entropy(x, t))
    assert torch.allclose(grad(ok), grad(F.cross_entropy))
    assert torch.allclose(grad(bad), 8 * grad(F.cross_entropy))
