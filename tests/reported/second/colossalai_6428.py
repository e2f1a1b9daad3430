"""hpcaitech/ColossalAI#6428: the fused rotary kernel computes the second half of Q from K, and the first half of K
from Q.

Chosen: fp32; out of place; as many K heads as Q heads.
"""

import torch

cell = {"dtype": "fp32", "autocast": "off"}


fixed = (2, 3)


def _halves(x, cos, sin):
    a, b = x.chunk(2, -1)
    return a * cos[:, None] - b * sin[:, None], a * sin[:, None] + b * cos[:, None]


def reference(q, k, cos, sin):
    return torch.cat(_halves(q, cos, sin), -1), torch.cat(_halves(k, cos, sin), -1)


def example(tokens=16, heads=4, half_dim=32):
    angle = torch.arange(tokens)[:, None] * 10000 ** (-torch.arange(half_dim) / half_dim)
    q, k = (torch.randn(tokens, heads, 2 * half_dim, requires_grad=True) for _ in range(2))
    return q, k, angle.cos(), angle.sin()


def _kernel(faulty, q, k, cos, sin):
    with torch.autocast("cpu", enabled=False):
        cos, sin = cos.float(), sin.float()
        (q0, q1), (k0, k1) = _halves(q.float(), cos, sin), _halves(k.float(), cos, sin)
        if faulty:
            q1, k0 = k1, q0
        return torch.cat([q0, q1], -1).to(q.dtype), torch.cat([k0, k1], -1).to(k.dtype)


def bad(q, k, cos, sin):
    return _kernel(True, q, k, cos, sin)


def ok(q, k, cos, sin):
    return _kernel(False, q, k, cos, sin)


def trigger():
    torch.manual_seed(0)
    args = example()
    for want, right, wrong in zip(reference(*args), ok(*args), bad(*args)):
        assert torch.allclose(right, want, atol=1e-6)
        assert not torch.allclose(wrong, want, atol=0.1)
