"""vllm-project/vllm#56578: Triton attention computes its soft cap's tanh as a ratio of exponentials. Both overflow once
a score passes about 88 times the cap, and the row becomes NaN.

Chosen: one sequence with dense keys, 64 keys a tile; `ok` calls tanh where upstream rearranges the exponentials.
"""

import torch

kwargs = {"softcap": 50.0}


def reference(q, k, v, softcap):
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scores = torch.einsum("qhd,khd->hqk", q * q.shape[2] ** -0.5, k)
    seen = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
    scores = softcap * (scores / softcap).tanh()
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), v)


def _kernel(q, k, v, softcap, fixed):
    assert softcap > 0 and q.shape[1] % k.shape[1] == 0 and len(q) <= len(k)
    queries = q.float().transpose(0, 1) * q.shape[2] ** -0.5
    keys, values = (t.float().repeat_interleave(q.shape[1] // k.shape[1], 1).transpose(0, 1) for t in (k, v))
    last = torch.arange(len(k) - len(q), len(k))[:, None]
    peak, total, acc = torch.tensor(-torch.inf), 0, 0
    for cols in torch.arange(len(k)).split(64):
        s = queries @ keys[:, cols].mT / softcap
        s = softcap * s.tanh() if fixed else softcap * (s.exp() - (-s).exp()) / (s.exp() + (-s).exp())
        s = torch.where(cols <= last, s, -torch.inf)
        new_peak = torch.maximum(peak, s.amax(-1, keepdim=True))
        p, shrink = (s - new_peak).exp(), (peak - new_peak).exp()
        peak, total, acc = new_peak, total * shrink + p.sum(-1, keepdim=True), acc * shrink + p @ values[:, cols]
    return (acc / total).transpose(0, 1).to(q.dtype)


def bad(q, k, v, softcap):
    return _kernel(q, k, v, softcap, fixed=False)


def ok(q, k, v, softcap):
    return _kernel(q, k, v, softcap, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(32, 8, 64).bfloat16(), torch.randn(128, 2, 64).bfloat16(), torch.randn(128, 2, 64).bfloat16()


def _error(fn, args):
    want = reference(*(a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in args), **kwargs)
    return ((fn(*args, **kwargs) - want).abs().max() / want.abs().max()).item()


def trigger():
    q, k, v = example()
    assert _error(ok, (q, k, v)) < 1e-2
    assert _error(bad, (q, k, v)) < 1e-2
    args = q * 50, k * 50, v  # scores reach the report's 5000 to 10000
    assert _error(ok, args) < 1e-2
    assert bad(*args, **kwargs).isnan().any()
