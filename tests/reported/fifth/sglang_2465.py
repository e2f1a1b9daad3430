"""sgl-project/sglang#2465: split-KV decoding leaves the scratch of a split unwritten when a short sequence has no
keys for it, and the second stage merges every split regardless.

Chosen: eight splits; a dense cache in place of the token table; the unwritten scratch holds zeros. The fault is
inferred from the fix's description and the guard in the fixed kernel.
"""

import torch

SPLITS = 8


def reference(q, k, v, seq_lens):
    group = q.shape[1] // k.shape[2]
    rows = []
    for i, n in enumerate(seq_lens.tolist()):
        keys, values = (t[i, :n].repeat_interleave(group, 1) for t in (k, v))
        p = (torch.einsum("hd,nhd->hn", q[i], keys) * q.shape[-1] ** -0.5).softmax(-1)
        rows.append(torch.einsum("hn,nhd->hd", p, values))
    return torch.stack(rows)


def _decode(q, k, v, seq_lens, fixed):
    batch, heads, size = q.shape
    kv_heads = k.shape[2]
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert k.shape[:3] == v.shape[:3] and k.shape[3] == size > 0 and len(k) == len(seq_lens) == batch
    assert heads % kv_heads == 0 and ((seq_lens > 0) & (seq_lens <= k.shape[1])).all()
    out = q.new_empty(batch, heads, v.shape[3])
    for i, n in enumerate(seq_lens.tolist()):
        step = -(-n // SPLITS)
        used = -(-n // step)
        query = q[i].float().unflatten(0, (kv_heads, -1)) * size**-0.5
        partial, lse = torch.zeros(SPLITS, *out.shape[1:]), torch.zeros(SPLITS, heads)
        for s in range(used):
            span = slice(s * step, min((s + 1) * step, n))
            scores = query @ k[i, span].float().permute(1, 2, 0)
            partial[s] = (scores.softmax(-1) @ v[i, span].float().transpose(0, 1)).flatten(0, 1)
            lse[s] = scores.logsumexp(-1).flatten()
        merged = used if fixed else SPLITS
        out[i] = (lse[:merged].softmax(0)[..., None] * partial[:merged]).sum(0)
    return out


def bad(q, k, v, seq_lens):
    return _decode(q, k, v, seq_lens, False)


def ok(q, k, v, seq_lens):
    return _decode(q, k, v, seq_lens, True)


def example():
    k, v = (torch.randn(2, 128, 2, 64, dtype=torch.bfloat16) for _ in range(2))
    return torch.randn(2, 8, 64, dtype=torch.bfloat16), k, v, torch.tensor([128, 128], dtype=torch.int32)


def trigger():
    def right(kernel, *args):
        want = reference(*(a.double() for a in args[:3]), args[3])
        return torch.allclose(kernel(*args).double(), want, rtol=1e-2, atol=1e-3)

    torch.manual_seed(0)
    q, k, v, seq_lens = example()
    assert right(ok, q, k, v, seq_lens)
    short = torch.tensor([5, 10], dtype=torch.int32)
    assert right(ok, q, k, v, short) and not right(bad, q, k, v, short)
