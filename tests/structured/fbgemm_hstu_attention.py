"""FBGEMM's jagged HSTU attention: causal pointwise SiLU scores divided by max_seq_len, where candidate items see the
history and themselves only.
"""

import torch
import torch.nn.functional as F

kwargs = {"max_seq_len": 64, "alpha": 0.125}


def reference(q, k, v, seq_offsets, num_targets, max_seq_len, alpha):
    out = torch.zeros_like(v)
    for b in range(num_targets.numel()):
        lo, hi = int(seq_offsets[b]), int(seq_offsets[b + 1])
        pos = torch.arange(hi - lo, device=q.device)
        ids = pos.clamp(max=hi - lo - int(num_targets[b]))
        mask = (ids[:, None] > ids) | (pos[:, None] == pos)
        p = F.silu(torch.einsum("qhd,khd->hqk", q[lo:hi].float(), k[lo:hi].float()) * alpha) / max_seq_len
        out[lo:hi] = torch.einsum("hqk,khd->qhd", p * mask, v[lo:hi].float()).to(v.dtype)
    return out


def ok(q, k, v, seq_offsets, num_targets, max_seq_len, alpha):
    assert q.dim() == 3 and q.shape == k.shape and v.shape[:2] == q.shape[:2] and max_seq_len > 0
    assert q.dtype == k.dtype == v.dtype == torch.bfloat16 and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert seq_offsets.shape == (num_targets.numel() + 1,)
    pos = torch.arange(max_seq_len, device=q.device)
    rows = seq_offsets[:-1, None] + pos
    live = rows < seq_offsets[1:, None]
    history = (seq_offsets.diff() - num_targets)[:, None, None]
    qp, kp, vp = (torch.where(live[..., None, None], x[rows * live], 0).float().transpose(1, 2) for x in (q, k, v))
    acc = torch.zeros_like(vp)
    for s in range(0, max_seq_len, 32):
        col, row = pos[s : s + 32], pos[s:, None]
        keep = ((col < row) & (col < history)) | (col == row)
        score = qp[:, :, s:] @ kp[:, :, s : s + 32].mT * alpha
        p = torch.where(keep[:, None], score / (1 + torch.exp(-score)) * (1.0 / max_seq_len), 0)
        acc[:, :, s:] += p.to(v.dtype).float() @ vp[:, :, s : s + 32]
    out = torch.zeros_like(v)
    out[rows[live]] = acc.transpose(1, 2)[live].to(v.dtype)
    return out


def example():
    torch.manual_seed(0)
    q, k, v = (torch.empty(160, 4, 64).uniform_(-0.1, 0.1).bfloat16() for _ in range(3))
    return q, k, v, torch.tensor([0, 30, 94, 110, 160]), torch.tensor([5, 10, 1, 8])
