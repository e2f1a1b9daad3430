"""unslothai/unsloth#11277: the fused cross-entropy path passed on the soft cap but not the logit scale, so Cohere and
Granite models trained on the loss of unscaled logits.

Chosen: one multiplier stands for both models' settings; labels are already shifted; chunks of 32 tokens with float32
logits; the example leaves the scale and the cap at their defaults. Rests on the report's text alone.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import relative_error


def reference(hidden, weight, labels, logit_scale=1.0, softcap=0.0):
    logits = hidden.float() @ weight.float().T * logit_scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


def _chunk_loss(hidden, weight, labels, logit_scale, softcap):
    logits = hidden @ weight.T * logit_scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    picked = logits.log_softmax(-1).gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return -torch.where(labels != -100, picked, 0).sum()


def _kernel(hidden, weight, labels, logit_scale, softcap, fixed):
    assert hidden.shape[:-1] == labels.shape and hidden.shape[-1] == weight.shape[1]
    chunks = zip(hidden.float().flatten(0, -2).split(32), labels.flatten().split(32))
    wide, scale = weight.float(), logit_scale if fixed else 1.0
    return sum(_chunk_loss(rows, wide, targets, scale, softcap) for rows, targets in chunks) / (labels != -100).sum()


def bad(hidden, weight, labels, logit_scale=1.0, softcap=0.0):
    return _kernel(hidden, weight, labels, logit_scale, softcap, False)


def ok(hidden, weight, labels, logit_scale=1.0, softcap=0.0):
    return _kernel(hidden, weight, labels, logit_scale, softcap, True)


def example():
    torch.manual_seed(0)
    hidden, weight = torch.randn(2, 32, 64), torch.randn(256, 64) / 8
    return hidden.requires_grad_(), weight.requires_grad_(), torch.randint(256, (2, 32))


def _results(function, args):
    """The outputs and their gradients under seeded cotangents."""
    torch.manual_seed(1)
    outs = function(*args)
    outs = outs if isinstance(outs, tuple) else (outs,)
    leaves = [a for a in args if torch.is_tensor(a) and a.requires_grad]
    return *outs, *torch.autograd.grad(outs, leaves, [torch.randn(o.shape).to(o.dtype) for o in outs])


def trigger():
    assert relative_error(_results(ok, example()), _results(reference, example())) < 1e-5
    args = *example(), 0.0625
    assert relative_error(_results(ok, args), _results(reference, args)) < 1e-5
    assert relative_error(_results(bad, args), _results(reference, args)) > 0.5
