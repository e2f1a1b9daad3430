"""ROCm/aiter#3641: the Gluon MLA decode kernel gives each split the floor of the length over the number of splits, so a
sequence shorter than that number leaves splits empty. An empty split still ran the last tile, with offsets that its
mask let through, and the reduction gave it weight. The fix returns early from empty splits and leaves them out.

Chosen: the bfloat16 regime for up to 16 heads, with a two-dimensional page table; an empty split's tile holds zeros;
each split is computed in one piece; the trigger's length hint, which sets the number of splits, is above a real length.
"""

import torch

from tests.reported.comparing import relative_error

BLOCK_N, LATENT, ROPE = 64, 512, 64


def reference(q, kv, page_table, seq_lens, sm_scale, min_kv_seq_len=1):
    out = []
    for row, pages, length in zip(q.float(), page_table.long(), seq_lens.tolist()):
        keys = kv[pages[:length]].float()
        out.append((row @ keys.T * sm_scale).softmax(-1) @ keys[:, :LATENT])
    return torch.stack(out).to(q.dtype)


def _kernel(q, kv, page_table, seq_lens, sm_scale, min_kv_seq_len, fixed):
    assert q.shape[2] == kv.shape[1] == LATENT + ROPE and 1 <= q.shape[1] <= 16
    assert q.dtype == kv.dtype == torch.bfloat16
    splits = max(1, min(256 // len(q), -(-min_kv_seq_len // BLOCK_N)))
    out = torch.zeros(*q.shape[:2], LATENT)
    for i, length in enumerate(seq_lens.tolist()):
        share, partial, lse = length // splits, [], []
        for split in range(splits):
            start, end = share * split, length if split == splits - 1 else share * (split + 1)
            if start == end and fixed:
                continue
            keys = kv[page_table[i, start:end].long()].float() if start < end else torch.zeros(BLOCK_N, kv.shape[1])
            scores = q[i].float() @ keys.T * sm_scale
            partial.append((scores.softmax(-1) @ keys[:, :LATENT]).to(q.dtype).float())
            lse.append(scores.logsumexp(-1))
        if partial:
            out[i] = (torch.stack(partial) * torch.stack(lse).softmax(0)[..., None]).sum(0)
    return out.to(q.dtype)


def bad(q, kv, page_table, seq_lens, sm_scale, min_kv_seq_len=1):
    return _kernel(q, kv, page_table, seq_lens, sm_scale, min_kv_seq_len, False)


def ok(q, kv, page_table, seq_lens, sm_scale, min_kv_seq_len=1):
    return _kernel(q, kv, page_table, seq_lens, sm_scale, min_kv_seq_len, True)


def example():
    torch.manual_seed(0)
    q, kv = torch.randn(2, 8, LATENT + ROPE).bfloat16(), torch.randn(512, LATENT + ROPE).bfloat16()
    lengths = torch.tensor([256, 200], dtype=torch.int32)
    return q, kv, torch.randperm(512).view(2, 256).int(), lengths, (LATENT + ROPE) ** -0.5, 200


def trigger():
    assert relative_error(ok(*example()), reference(*example())) < 1e-2
    args = example()
    args[3][1] = 3
    assert relative_error(ok(*args), reference(*args)) < 1e-2
    assert relative_error(bad(*args), reference(*args)) > 0.5
