"""FlashAttention-2's causal forward with grouped heads and Gemma's tanh cap, using base-2 exponentials. The mask is
aligned to the bottom right, and a query that sees no key gives zero.
"""

import torch

kwargs = {"softcap": 50.0}


def reference(q, k, v, softcap):
    k, v = (t.float().repeat_interleave(q.shape[2] // t.shape[2], 2) for t in (k, v))
    s = torch.einsum("bqhd,bkhd->bhqk", q.float(), k) * q.shape[-1] ** -0.5
    mask = torch.ones(s.shape[2:], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
    p = (softcap * torch.tanh(s / softcap)).masked_fill(~mask, -torch.inf).softmax(-1).masked_fill(~mask, 0)
    return torch.einsum("bhqk,bkhd->bqhd", p, v).to(q.dtype)


def ok(q, k, v, softcap):
    (_, nq, heads, dim), nk = q.shape, k.shape[1]
    assert q.dtype in (torch.float16, torch.bfloat16) and q.dtype == k.dtype == v.dtype
    assert dim % 8 == 0 and dim <= 256 and heads % k.shape[2] == 0 and softcap > 0
    head, out = torch.arange(heads) // (heads // k.shape[2]), torch.empty_like(q)
    for m in range(0, nq, 64):
        tile = q[:, m : m + 64].float().transpose(1, 2)
        last = m + torch.arange(tile.shape[2])[:, None] + nk - nq
        acc, top, total = torch.zeros_like(tile), torch.full_like(tile[..., :1], -torch.inf), 0 * last.float()
        for n in reversed(range(0, int(last[-1]) + 1, 64)):
            kt, vt = (t[:, n : n + 64, head].float().transpose(1, 2) for t in (k, v))
            s = torch.tanh(tile @ kt.mT * (dim**-0.5 / softcap)) * (softcap * 1.4426950408889634)
            s = torch.where(n + torch.arange(kt.shape[2]) <= last, s, -torch.inf)
            new = torch.maximum(top, s.amax(-1, keepdim=True))
            shift = torch.where(new == -torch.inf, 0, new)
            p, alpha = torch.exp2(s - shift), torch.exp2(top - shift)
            acc, total, top = acc * alpha + p.to(q.dtype).float() @ vt, total * alpha + p.sum(-1, keepdim=True), new
        out[:, m : m + 64] = (acc / torch.where(total == 0, 1, total)).transpose(1, 2)
    return out


def example(nq=128, nk=128, dim=64):
    torch.manual_seed(0)
    return tuple(torch.randn(2, n, h, dim).bfloat16() for n, h in ((nq, 4), (nk, 2), (nk, 2)))
