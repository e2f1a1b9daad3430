"""ROCm/aiter#4247: with softmax scores, the register kernel of the top-k gate added the correction bias to the logits
as it loaded them, and again after normalising. The bias should only steer the choice; it changed both the chosen
experts and their weights.

Chosen: of the report's faults, the one on finite input; softmax scores only; the register kernel serves 64, 128, 256
and 384 experts and a sound kernel the rest; ties go to the lower id. The example has no bias, which is optional. I saw
the dispatch code, not the kernel's body. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error


def reference(logits, topk, bias=None, renormalize=True):
    scores = logits.float().softmax(-1)
    choice = scores if bias is None else scores + bias.float()
    ids = choice.sort(dim=-1, descending=True, stable=True).indices[:, :topk]
    weights = scores.gather(1, ids)
    return (weights / weights.sum(1, keepdim=True) if renormalize else weights), ids.int()


def _kernel(logits, topk, bias, renormalize, fixed):
    tokens, experts = logits.shape
    assert 0 < topk <= experts and (bias is None or (bias.shape == (experts,) and bias.isfinite().all()))
    row = logits.float()
    if bias is not None and experts in (64, 128, 256, 384) and not fixed:
        row = row + bias.float()
    scores = row.softmax(-1)
    choice = scores.clone() if bias is None else scores + bias.float()
    weights, ids = torch.empty(tokens, topk), torch.empty(tokens, topk, dtype=torch.int32)
    for slot in range(topk):
        best = choice.argmax(1, keepdim=True)
        weights[:, slot], ids[:, slot] = scores.gather(1, best)[:, 0], best[:, 0]
        choice.scatter_(1, best, -torch.inf)
    return (weights / weights.sum(1, keepdim=True) if renormalize else weights), ids


def bad(logits, topk, bias=None, renormalize=True):
    return _kernel(logits, topk, bias, renormalize, False)


def ok(logits, topk, bias=None, renormalize=True):
    return _kernel(logits, topk, bias, renormalize, True)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 64), 4


def trigger():
    biased = (*example(), torch.randn(64) / 10)
    for args in (example(), biased):
        assert relative_error(ok(*args), reference(*args)) < 1e-5
    assert relative_error(bad(*biased)[0], reference(*biased)[0]) > 0.01
