"""linkedin/Liger-Kernel#421 (fixed in #435): cross entropy always adds up its row losses, so reduction="none" gives one
number where a loss for each row was asked for.

Chosen: the loss alone, without smoothing, soft cap or z-loss. The mean over no counted rows is zero.
"""

import torch

from tests.reported.comparing import outputs_agree

BLOCK, IGNORE = 32768, -100


def reference(logits, target, reduction):
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    losses = torch.nn.functional.cross_entropy(wide, target, ignore_index=IGNORE, reduction="none")
    if reduction == "mean":
        losses = losses / (target != IGNORE).sum().clamp_min(1)
    return (losses if reduction == "none" else losses.sum()).to(logits.dtype)


def _kernel(logits, target, reduction, fixed):
    assert reduction in ("mean", "sum", "none")
    assert logits.ndim == 2 and logits.numel() > 0 and logits.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert target.shape == logits.shape[:1] and target.dtype == torch.int64
    counted = target != IGNORE
    assert ((target >= 0) & (target < logits.shape[1]))[counted].all()
    x = logits.float()
    x = x - x.detach().amax(1, keepdim=True)
    total = sum(block.exp().sum(1) for block in x.split(BLOCK, 1))
    losses = torch.where(counted, total.log() - x.gather(1, target.clamp_min(0)[:, None])[:, 0], 0)
    if reduction == "mean":
        losses = losses / counted.sum().clamp_min(1)
    return (losses if fixed and reduction == "none" else losses.sum()).to(logits.dtype)


def bad(logits, target, reduction):
    return _kernel(logits, target, reduction, fixed=False)


def ok(logits, target, reduction):
    return _kernel(logits, target, reduction, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 512), torch.randint(512, (16,)), "mean"


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-5, atol=1e-6)


def trigger():
    assert _right(ok, example())
    args = *example()[:2], "none"
    args[1][-2:] = IGNORE
    assert _right(ok, args)
    assert not _right(bad, args)
