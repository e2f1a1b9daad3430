"""vllm-project/vllm#18100: unified attention spans a tile with arange(BLOCK_Q * queries per key head). That length must
be a power of two, so the kernel raises for a group such as Llama 4's five; the fix spans the whole tile of 16.

Chosen: one sequence with dense keys, all tiles at once, and a ValueError for Triton's compilation error.
"""

import torch

from tests.reported.comparing import output_error

BLOCK_M = 16


def reference(q, k, v):
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scores = torch.einsum("qhd,khd->hqk", q * q.shape[2] ** -0.5, k)
    seen = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), v)


def _arange(n):
    if n & (n - 1):
        raise ValueError("a Triton range must be a power of two long")
    return torch.arange(n)


def _kernel(q, k, v, fixed):
    group = q.shape[1] // k.shape[1]
    assert q.shape[1] % k.shape[1] == 0 and group <= BLOCK_M and len(q) <= len(k)
    block_q = BLOCK_M // group
    lanes = _arange(BLOCK_M if fixed else block_q * group)
    token = torch.arange(0, len(q), block_q)[:, None] + lanes // group
    live = token < len(q)
    token, member = token[live], (lanes % group).expand_as(live)[live]
    seen = torch.arange(len(k)) <= token[:, None] + len(k) - len(q)
    out = q.new_empty(*q.shape[:2], v.shape[2])
    for kv_head in range(k.shape[1]):
        head = kv_head * group + member
        scores = q[token, head].float() @ k[:, kv_head].float().T * q.shape[2] ** -0.5
        out[token, head] = (scores.masked_fill(~seen, -torch.inf).softmax(-1) @ v[:, kv_head].float()).to(q.dtype)
    return out


def bad(q, k, v):
    return _kernel(q, k, v, fixed=False)


def ok(q, k, v):
    return _kernel(q, k, v, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(32, 8, 64).half(), torch.randn(128, 2, 64).half(), torch.randn(128, 2, 64).half()


def trigger():
    q, k, v = example()
    assert output_error(reference, ok, (q, k, v)) < 1e-3
    assert output_error(reference, bad, (q, k, v)) < 1e-3
    args = torch.randn(32, 10, 64).half(), k, v
    assert output_error(reference, ok, args) < 1e-3
    raised = False
    try:
        bad(*args)
    except ValueError:
        raised = True
    assert raised
