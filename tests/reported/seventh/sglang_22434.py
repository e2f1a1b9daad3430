"""sgl-project/sglang#22434: CPU prefill attention applies the causal mask only to the last block of keys. Beyond 4096
tokens it uses blocks of 512 queries and 768 keys, where the diagonal also crosses the block before the last, so
queries see the future.

Chosen: one sequence with no prefix, heads first; the block sizes for shorter inputs; the store before the start of
the score buffer, which the report also names, is dropped.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import outputs_agree


def reference(q, k, v):
    return F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]


def _blocks(length):
    for limit, sizes in ((256, (32, 64)), (1024, (128, 256)), (4096, (256, 768))):
        if length <= limit:
            return sizes
    return 512, 768


def _kernel(q, k, v, fixed):
    assert q.ndim == 3 and q.shape == k.shape == v.shape
    length, out = q.shape[1], q.new_empty(q.shape)
    block_m, block_n = _blocks(length)
    for m in range(0, length, block_m):
        end = min(m + block_m, length)
        query = q[:, m:end].float() * q.shape[-1] ** -0.5
        top = torch.full((len(q), end - m, 1), torch.finfo(torch.float32).min)
        total, acc = torch.zeros_like(top), torch.zeros_like(query)
        for n in range(0, end, block_n):
            keys = slice(n, min(n + block_n, end))
            s = query @ k[:, keys].float().mT
            if (keys.stop - 1 > m) if fixed else (end - n <= block_n):
                s = s.masked_fill(torch.arange(n, keys.stop) > torch.arange(m, end)[:, None], -torch.inf)
            new = torch.maximum(top, s.amax(-1, keepdim=True))
            p, shrink = (s - new).exp(), (top - new).exp()
            total = total * shrink + p.sum(-1, keepdim=True)
            acc, top = acc * shrink + p @ v[..., keys, :].float(), new
        out[:, m:end] = acc / total
    return out


def bad(q, k, v):
    return _kernel(q, k, v, fixed=False)


def ok(q, k, v):
    return _kernel(q, k, v, fixed=True)


def example():
    torch.manual_seed(0)
    return tuple(torch.randn(4, 128, 64).bfloat16() for _ in range(3))


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-2, atol=2e-3)


def trigger():
    assert _right(ok, example())
    args = tuple(torch.randn(1, 4200, 32).bfloat16() for _ in range(3))
    assert _right(ok, args)
    assert not _right(bad, args)
