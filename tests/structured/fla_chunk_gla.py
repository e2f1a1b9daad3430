"""flash-linear-attention's chunked gated linear attention, with per-channel log-space forget gates and an fp32
state.
"""

import torch


def reference(q, k, v, g, initial_state):
    dtype = q.dtype
    q, k, v, g, h = (x.float() for x in (q, k, v, g, initial_state))
    out = []
    for t in range(q.shape[1]):
        h = h * g[:, t].exp()[..., None] + k[:, t, :, :, None] * v[:, t, :, None]
        out.append(torch.einsum("bhk,bhkv->bhv", q[:, t] * q.shape[-1] ** -0.5, h))
    return torch.stack(out, 1).to(dtype), h


def ok(q, k, v, g, initial_state):
    b, t, heads, dk = q.shape
    assert q.shape == k.shape == g.shape and v.shape[:3] == q.shape[:3] and q.dtype == k.dtype == v.dtype
    assert initial_state.shape == (b, heads, dk, v.shape[-1]) and initial_state.dtype == torch.float32
    dtype = q.dtype

    def rounded(x):
        return x.to(dtype).float()

    h, out = initial_state, []
    for s in range(0, t, 16):
        qc, kc, vc, gc = (x[:, s : s + 16].transpose(1, 2).float() for x in (q, k, v, g))
        qc, gc = qc * dk**-0.5, gc.cumsum(2)
        causal = torch.ones(qc.shape[2], qc.shape[2], dtype=torch.bool, device=q.device).tril()
        decay = (gc[:, :, :, None] - gc[:, :, None]).masked_fill(~causal[..., None], -torch.inf).exp()
        a = (qc[:, :, :, None] * kc[:, :, None] * decay).sum(-1)
        out.append((rounded(qc * gc.exp()) @ rounded(h) + rounded(a) @ vc).to(dtype).transpose(1, 2))
        last = gc[:, :, -1:]
        h = h * last.exp().mT + rounded(kc * (last - gc).exp()).mT @ vc
    return torch.cat(out, 1), h


def example():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 64, 2, 32).bfloat16() for _ in range(3))
    g = (torch.nn.functional.logsigmoid(torch.randn(2, 64, 2, 32)) / 16).bfloat16()
    return q, k, v, g, torch.randn(2, 2, 32, 32)
