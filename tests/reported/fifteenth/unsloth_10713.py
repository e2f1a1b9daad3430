"""unslothai/unsloth#10713: the cross entropy flattens its batch with view, which raises on sliced or transposed
batches, and its kernel steps through the vocabulary and the labels with a stride of one whatever their real strides.

Chosen: the forward alone, without soft-capping. A read past the end of a storage gives its last element.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import outputs_agree

MAX_BLOCK = 65536


def reference(logits, labels):
    z = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(z.flatten(0, 1), labels.flatten().long())


def _load(t, offsets):
    memory = t.as_strided((t.untyped_storage().nbytes() // t.element_size(),), (1,), 0)
    return memory[(t.storage_offset() + offsets).clamp(0, len(memory) - 1)]


def _kernel(logits, labels, fixed):
    assert logits.ndim == 3 and logits.numel() > 0 and labels.shape == logits.shape[:2]
    assert logits.dtype in (torch.float16, torch.bfloat16, torch.float32)
    vocab = logits.shape[2]
    assert ((labels == -100) | ((labels >= 0) & (labels < vocab))).all()
    if fixed:
        rows, targets = logits.reshape(-1, vocab).contiguous(), labels.reshape(-1).contiguous()
    else:
        rows, targets = logits.view(-1, vocab), labels.view(-1)
    program = torch.arange(len(rows))
    start, target = program * rows.stride(0), _load(targets, program)
    lanes = _load(rows, start[:, None] + torch.arange(vocab)).float()
    total = torch.stack([block.logsumexp(1) for block in lanes.split(MAX_BLOCK, 1)]).logsumexp(0)
    losses = torch.where(target == -100, 0, total - _load(rows, start + target).float())
    return losses.sum() / (labels != -100).sum()


def bad(logits, labels):
    return _kernel(logits, labels, fixed=False)


def ok(logits, labels):
    return _kernel(logits, labels, fixed=True)


def example():
    torch.manual_seed(0)
    labels = torch.randint(1000, (2, 8))
    labels[:, -1] = -100
    return torch.randn(2, 8, 1000), labels


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-5)


def trigger():
    assert _right(ok, example())
    logits, labels = example()
    args = torch.randn(2, 8, 2000)[..., ::2], labels
    assert _right(ok, args)
    assert not _right(bad, args)
    args = logits[:, :-1], labels[:, 1:]
    assert _right(ok, args)
    try:
        bad(*args)
    except RuntimeError:
        return
    raise AssertionError("bad did not raise")
