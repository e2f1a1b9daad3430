"""FlashInfer's block-sparse attention: a BSR pattern lists the key blocks of each query block, and an online softmax
walks the list.
"""

import torch
import torch.nn.functional as F

kwargs = {"R": 16, "C": 16}


def reference(q, k, v, indptr, indices, R, C):
    mask = torch.zeros(q.shape[0] // R, k.shape[0] // C, dtype=torch.bool, device=q.device)
    for i in range(mask.shape[0]):
        mask[i, indices[indptr[i] : indptr[i + 1]].long()] = True
    mask = mask.repeat_interleave(R, 0).repeat_interleave(C, 1)
    out = F.scaled_dot_product_attention(*(x.transpose(0, 1).float() for x in (q, k, v)), attn_mask=mask)
    return out.transpose(0, 1).to(q.dtype)


def ok(q, k, v, indptr, indices, R, C):
    m, h, d = q.shape
    assert k.shape == v.shape and k.shape[1:] == (h, d) and m % R == 0 and k.shape[0] % C == 0 and d in (64, 128, 256)
    assert indptr.shape == (m // R + 1,) and indptr.dtype == indices.dtype == torch.int32
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    qb = q.reshape(-1, R, h, d).transpose(1, 2).float()
    kb, vb = (x.reshape(-1, C, h, d).transpose(1, 2) for x in (k, v))
    top = torch.full_like(qb[..., :1], -torch.inf)
    total, acc = torch.zeros_like(top), torch.zeros_like(qb)
    counts = indptr.diff()
    for j in range(int(counts.max())):
        rows = counts > j
        block = indices[indptr[:-1][rows].long() + j].long()
        s = qb[rows] @ kb[block].float().mT * (d**-0.5 * 1.4426950408889634)
        new = torch.maximum(top[rows], s.amax(-1, keepdim=True))
        p, fix = torch.exp2(s - new).to(q.dtype).float(), torch.exp2(top[rows] - new)
        total[rows] = total[rows] * fix + p.sum(-1, keepdim=True)
        acc[rows] = acc[rows] * fix + p @ vb[block].float()
        top[rows] = new
    return (acc / total.masked_fill(total == 0, 1)).transpose(1, 2).reshape(m, h, d).to(q.dtype)


def example():
    torch.manual_seed(0)
    q, k, v = (torch.randn(128, 2, 64).half() for _ in range(3))
    pattern = (torch.rand(8, 8) < 0.25) | torch.eye(8, dtype=torch.bool)
    return q, k, v, F.pad(pattern.sum(1).cumsum(0), (1, 0)).int(), pattern.nonzero()[:, 1].int()
