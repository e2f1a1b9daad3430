"""linkedin/Liger-Kernel#488: fused linear cross entropy accepts reduction="none", but its forward ends by summing the
tokens' losses whatever was asked, so a scalar comes back in place of one loss for each token.

Chosen: no bias, smoothing or class weights; the gradients come from autograd; the loss is fp32; some token must count
when a mean is asked for.
"""

import torch
from torch.nn.functional import cross_entropy

from tests.reported.comparing import outputs_agree

IGNORE = -100


def reference(x, weight, target, reduction="mean"):
    wide = torch.promote_types(x.dtype, torch.float32)
    return cross_entropy(x.to(wide) @ weight.to(wide).T, target, ignore_index=IGNORE, reduction=reduction)


def _kernel(x, weight, target, reduction, fixed):
    assert x.ndim == weight.ndim == 2 and x.shape[1] == weight.shape[1] and target.shape == (len(x),)
    assert x.dtype == weight.dtype and x.dtype in (torch.float16, torch.bfloat16, torch.float32) and x.numel() > 0
    assert reduction in ("mean", "sum", "none") and target.dtype == torch.int64
    counted = target != IGNORE
    assert ((target >= 0) & (target < len(weight)))[counted].all() and (reduction != "mean" or counted.any())
    growth = -(-len(weight) // x.shape[1])
    chunk, losses, columns = 1 << (-(-len(x) // growth) - 1).bit_length(), [], weight.float().T
    for rows, labels in zip(x.split(chunk), target.split(chunk), strict=True):
        logits = rows.float() @ columns
        logits = logits - logits.amax(1, keepdim=True).detach()
        loss = logits.exp().sum(1).log() - logits.gather(1, labels.clamp(min=0)[:, None])[:, 0]
        losses.append(torch.where(labels != IGNORE, loss, 0))
    losses = torch.cat(losses) / (counted.sum() if reduction == "mean" else 1)
    return losses if fixed and reduction == "none" else losses.sum()


def bad(x, weight, target, reduction="mean"):
    return _kernel(x, weight, target, reduction, fixed=False)


def ok(x, weight, target, reduction="mean"):
    return _kernel(x, weight, target, reduction, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(32, 64).requires_grad_(), (torch.randn(256, 64) / 8).requires_grad_(), torch.randint(256, (32,))


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-4)


def trigger():
    assert _right(ok, example())
    args = *example(), "none"
    assert _right(ok, args)
    assert not _right(bad, args)
