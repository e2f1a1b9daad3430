"""unslothai/unsloth#10616: the cross entropy fills the lanes past the vocabulary with -inf and then soft-caps the whole
block, which lifts them to -cap. They join the logsumexp, and show when the real logits lie near that floor.

Chosen: the forward alone, returning the loss of each token, without logit scaling.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import outputs_agree

MAX_BLOCK = 65536


def reference(logits, labels, softcap):
    z = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if softcap:
        z = softcap * (z / softcap).tanh()
    return F.cross_entropy(z.flatten(0, 1), labels.flatten().long(), reduction="none").view(labels.shape)


def _kernel(logits, labels, softcap, fixed):
    assert logits.ndim == 3 and logits.numel() > 0 and labels.shape == logits.shape[:2] and softcap >= 0
    assert logits.dtype in (torch.float16, torch.bfloat16, torch.float32)
    vocab, ignored = logits.shape[2], labels == -100
    assert (ignored | ((labels >= 0) & (labels < vocab))).all()
    block = min(1 << (vocab - 1).bit_length(), MAX_BLOCK)
    lanes = F.pad(logits.float(), (0, -vocab % block), value=-torch.inf)
    if softcap:
        lanes = softcap * (lanes / softcap).tanh()
        if fixed:
            lanes[..., vocab:] = -torch.inf
    total = lanes.unflatten(2, (-1, block)).logsumexp(3).logsumexp(2)
    return torch.where(ignored, 0, total - lanes.gather(2, labels.long().clamp(min=0)[..., None])[..., 0])


def bad(logits, labels, softcap):
    return _kernel(logits, labels, softcap, fixed=False)


def ok(logits, labels, softcap):
    return _kernel(logits, labels, softcap, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(2, 8, 1000), torch.randint(1000, (2, 8)), 30.0


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-5)


def trigger():
    assert _right(ok, example())
    args = torch.randn(1, 4, 32000) - 100, torch.randint(32000, (1, 4)), 30.0
    assert _right(ok, args)
    assert not _right(bad, args)
