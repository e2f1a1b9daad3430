"""vllm-project/vllm#51782: persistent_topk sorts a row into 256 coarse bins and refines the bin that holds the k-th
value in a buffer of 16384 candidates. Candidates that do not fit are dropped, however large they are.

Chosen: the kernel with one block a row, for any number of rows; the buffer fills in index order; the result is the
selected values in falling order, padded with -inf, since the order of the indices is free.
"""

import torch

from tests.reported.comparing import outputs_agree

CAPACITY = 16384


def reference(logits, lengths, k):
    live = torch.arange(logits.shape[1]) < lengths[:, None]
    padded = torch.nn.functional.pad(logits.masked_fill(~live, -torch.inf), (0, k), value=-torch.inf)
    return padded.topk(k).values


def _kernel(logits, lengths, k, fixed):
    assert logits.ndim == 2 and logits.dtype == torch.float32 and k in (512, 1024, 2048)
    assert lengths.shape == logits.shape[:1] and lengths.dtype == torch.int32
    assert ((lengths >= 0) & (lengths <= logits.shape[1])).all()
    out = logits.new_full((len(logits), k), -torch.inf)
    for r, n in enumerate(lengths.tolist()):
        row = logits[r, :n]
        if n > k:
            bits = row.half().view(torch.int16).long() & 0xFFFF
            bins = torch.where(bits >= 0x8000, 0xFFFF - bits, bits + 0x8000) >> 8
            at_least = torch.bincount(bins, minlength=256).flip(0).cumsum(0).flip(0)
            edge = (at_least >= k).sum() - 1
            sure, candidates = row[bins > edge], row[bins == edge]
            if not fixed:
                candidates = candidates[:CAPACITY]
            row = torch.cat([sure, candidates.topk(k - len(sure)).values])
        out[r, : len(row)] = row.sort(descending=True).values
    return out


def bad(logits, lengths, k):
    return _kernel(logits, lengths, k, fixed=False)


def ok(logits, lengths, k):
    return _kernel(logits, lengths, k, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(4, 4096), torch.tensor([4096, 3000, 2500, 4000], dtype=torch.int32), 2048


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 0)


def trigger():
    assert _right(ok, example())
    args = 1 + 0.24 * torch.rand(33, 20000), torch.full((33,), 20000, dtype=torch.int32), 2048
    assert _right(ok, args)
    assert not _right(bad, args)
