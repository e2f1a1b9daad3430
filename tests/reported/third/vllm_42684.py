"""vllm-project/vllm#42684: the top-k/top-p filter finds a row at row * vocab_size, whatever the strides are, so it
filters the wrong memory when the logits are a slice of a padded vocabulary.

Chosen: only the top-k half is ported, and logits equal to the k-th largest are kept.
"""

import torch

from tests.reported.comparing import outputs_agree

in_place = ["logits"]


def reference(logits, k):
    cutoff = logits.sort(-1, descending=True).values.gather(-1, k.long()[:, None] - 1)
    return logits.masked_fill_(logits < cutoff, -torch.inf)


def _kernel(logits, k, fixed):
    vocab = logits.shape[1]
    work = logits.contiguous() if fixed and logits.stride(1) != 1 else logits
    row_stride = work.stride(0) if fixed else vocab
    for b, keep in enumerate(k.tolist()):
        assert 1 <= keep <= vocab
        row = work.as_strided((vocab,), (1,), work.storage_offset() + b * row_stride)
        row.masked_fill_(row < row.topk(keep).values[-1], -torch.inf)
    if work is not logits:
        logits.copy_(work)
    return logits


def bad(logits, k):
    return _kernel(logits, k, fixed=False)


def ok(logits, k):
    return _kernel(logits, k, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(8, 1024), torch.randint(1, 64, (8,), dtype=torch.int32)


def trigger():
    assert outputs_agree(reference, ok, example(), 0)
    padded, k = torch.randn(4, 100288), torch.full((4,), 50, dtype=torch.int32)
    padded[:, 100278:] = 10.0
    assert not outputs_agree(reference, bad, (padded.clone()[:, :100278], k), 0)
    assert outputs_agree(reference, ok, (padded.clone()[:, :100278], k), 0)
