"""pytorch/pytorch#52241: ctc_loss returns the gradient for logits before log_softmax, not for the log_probs it was
given.

The report is open, so `bad` is PyTorch's own behaviour and `ok` is my fix. They agree behind a log_softmax; on a
leaf, `ok` matches finite differences and not F.ctc_loss.
"""

import torch
import torch.nn.functional as F

op = "ctc_loss"
cell = {"dtype": "fp32", "autocast": "off"}


def kernel(faulty, log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity):
    dtype = torch.float32 if torch.is_autocast_enabled("cpu") else log_probs.dtype
    with torch.autocast("cpu", enabled=False):
        lp, frames = log_probs.float(), torch.as_tensor(input_lengths)
        valid = torch.arange(len(lp)).view(-1, *[1] * (lp.dim() - 1)) < frames.reshape(*lp.shape[1:-1], 1)
        if faulty:
            loss = F.ctc_loss(lp, targets, input_lengths, target_lengths, blank, "none", zero_infinity)
        else:
            lp = lp.masked_fill(~valid, 0)
            loss = F.ctc_loss(lp.log_softmax(-1), targets, input_lengths, target_lengths, blank, "none", zero_infinity)
            offset = (lp.logsumexp(-1, keepdim=True) * valid).sum(0).squeeze(-1)
            possible = ~F.ctc_loss(lp.detach(), targets, input_lengths, target_lengths, blank, "none").isinf()
            loss = loss - offset * possible
        if reduction == "mean":
            loss = (loss / torch.as_tensor(target_lengths).clamp(min=1)).mean()
        return (loss.sum() if reduction == "sum" else loss).to(dtype)


def ok(log_probs, targets, input_lengths, target_lengths, blank=0, reduction="mean", zero_infinity=False):
    return kernel(False, log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity)


def bad(log_probs, targets, input_lengths, target_lengths, blank=0, reduction="mean", zero_infinity=False):
    return kernel(True, log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity)


def trigger():
    torch.manual_seed(1)
    lp, rest = torch.randn(6, 1, 8).log_softmax(-1).requires_grad_(), (torch.tensor([[1, 4, 2]]), [6], [3])
    steps = 1e-5 * torch.eye(48).double().view(48, 6, 1, 8)
    want = torch.stack([F.ctc_loss(lp + s, *rest) - F.ctc_loss(lp - s, *rest) for s in steps]) / 2e-5
    good, wrong = (torch.autograd.grad(f(lp, *rest), lp)[0].flatten() for f in (ok, bad))
    assert (good - want).abs().max() < 1e-5
    assert (wrong - want).abs().max() > 0.01
