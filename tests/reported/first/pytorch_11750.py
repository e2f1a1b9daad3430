"""pytorch/pytorch#11750: ctc_loss's backward leaves part of the gradient unscaled by grad_output.

The report does not say which part; I chose the exp(log_probs) term, from my memory of the source. That error
cancels behind a log_softmax, and shows on a leaf as in the report. The trigger has a smaller batch.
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
        lp = lp.clone()
        loss = F.ctc_loss(lp, targets, input_lengths, target_lengths, blank, "none", zero_infinity)
        if faulty and loss.requires_grad:
            probs, seen = lp.detach().exp().masked_fill(~valid, 0), {}
            loss.register_hook(lambda g: seen.update(scale=g.reshape(-1, 1)))
            lp.register_hook(lambda g: g + probs * (1 - seen["scale"]))
        if reduction == "mean":
            loss = (loss / torch.as_tensor(target_lengths).clamp(min=1)).mean()
        return (loss.sum() if reduction == "sum" else loss).to(dtype)


def ok(log_probs, targets, input_lengths, target_lengths, blank=0, reduction="mean", zero_infinity=False):
    return kernel(False, log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity)


def bad(log_probs, targets, input_lengths, target_lengths, blank=0, reduction="mean", zero_infinity=False):
    return kernel(True, log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity)


def trigger():
    torch.manual_seed(1234)
    lp = torch.randn(150, 4, 101).log_softmax(2).requires_grad_()
    rest = torch.randint(1, 100, (4, 15)), [150] * 4, [15] * 4, 0, "sum"
    want = 2 * torch.autograd.grad(F.ctc_loss(lp, *rest), lp)[0]
    good, wrong = (torch.autograd.grad(2 * f(lp, *rest), lp)[0] for f in (ok, bad))
    assert torch.allclose(good, want, atol=1e-5)
    assert (wrong - want).abs().max() > 0.01
