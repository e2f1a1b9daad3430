"""sgl-project/sglang#33915: attention through the FlashInfer backend ran without its logit soft cap. Whether scores are
capped is compiled into the kernel when the call is planned. The backend gave the cap only to the later run step, which
accepts the number but hands it to a kernel built with no capping.

Chosen: one causal sequence; a cap of 50, as in Gemma 2, and a gain of 12 on queries and keys for the report's input;
the example has no cap, like most models. The window that is lost in the same way is left out. Rests on the text alone,
that of the report and of its fix (#34093).
"""

import torch

from tests.reported.comparing import relative_error

BLOCK = 32
kwargs = {"logit_cap": 0.0}


def reference(q, k, v, logit_cap=0.0):
    group = q.shape[1] // k.shape[1]
    k32, v32 = (t.float().repeat_interleave(group, 1) for t in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k32) * q.shape[2] ** -0.5
    if logit_cap > 0:
        scores = logit_cap * torch.tanh(scores / logit_cap)
    future = torch.ones(len(q), len(q), dtype=torch.bool).triu(1)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(future, float("-inf")).softmax(-1), v32).to(q.dtype)


def _plan(planned_cap=0.0):
    capping = planned_cap > 0

    def run(q, k, v, cap):
        n, heads, dim = q.shape
        assert k.shape == v.shape and k.shape[0] == n >= 1 and k.shape[2] == dim and heads % k.shape[1] == 0
        assert q.dtype == k.dtype == v.dtype and cap >= 0
        kv_head = torch.arange(heads) // (heads // k.shape[1])
        q32, k32, v32 = (t.float().transpose(0, 1) for t in (q, k[:, kv_head], v[:, kv_head]))
        top, total = torch.full((heads, n, 1), float("-inf")), torch.zeros(heads, n, 1)
        acc, position = torch.zeros(heads, n, dim), torch.arange(n)
        for start in range(0, n, BLOCK):
            keys = slice(start, start + BLOCK)
            scores = q32 @ k32[:, keys].mT * dim**-0.5
            if capping:
                scores = cap * torch.tanh(scores / cap)
            scores = scores.masked_fill(position[keys] > position[:, None], float("-inf"))
            new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
            p, shrink = (scores - new_top).exp(), (top - new_top).exp()
            acc, total, top = acc * shrink + p @ v32[:, keys], total * shrink + p.sum(-1, keepdim=True), new_top
        return (acc / total).transpose(0, 1).contiguous().to(q.dtype)

    return run


def bad(q, k, v, logit_cap=0.0):
    return _plan()(q, k, v, logit_cap)


def ok(q, k, v, logit_cap=0.0):
    return _plan(logit_cap)(q, k, v, logit_cap)


def example():
    torch.manual_seed(0)
    return tuple(torch.randn(64, heads, 64).bfloat16() for heads in (4, 2, 2))


def trigger():
    q, k, v = example()
    assert relative_error(ok(q, k, v), reference(q, k, v)) < 1e-2
    args = q * 12, k * 12, v, 50.0
    assert relative_error(ok(*args), reference(*args)) < 1e-2
    assert relative_error(bad(*args), reference(*args)) > 0.3
