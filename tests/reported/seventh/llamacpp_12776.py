"""ggml-org/llama.cpp#12776: the Vulkan flash attention shader starts its running maximum at -inf. If the mask hides
the whole first tile from a row, it subtracts -inf from -inf and the row is NaN.

Chosen: tiles of 64 keys; fp32 accumulation; half-precision queries; a mask shared by all heads; the failing input is
a cache whose first cells belong to another sequence.
"""

import torch

from tests.reported.comparing import outputs_agree

TILE = 64


def reference(q, k, v, mask):
    return (q @ k.mT * q.shape[-1] ** -0.5 + mask).softmax(-1) @ v


def _kernel(q, k, v, mask, fixed):
    assert k.shape == v.shape and q.shape[:2] == k.shape[:2]
    assert mask.dtype == torch.float16 and mask.shape == (q.shape[2], k.shape[2])
    top = torch.full((*q.shape[:3], 1), torch.finfo(torch.float32).min / 2 if fixed else -torch.inf)
    total, acc, scaled = torch.zeros_like(top), torch.zeros(q.shape), q.float() * q.shape[-1] ** -0.5
    for start in range(0, k.shape[2], TILE):
        keys = slice(start, start + TILE)
        s = scaled @ k[:, :, keys].float().mT + mask[:, keys].float()
        new = torch.maximum(top, s.amax(-1, keepdim=True))
        p, shrink = (s - new).exp(), (top - new).exp()
        total = total * shrink + p.sum(-1, keepdim=True)
        acc, top = acc * shrink + p @ v[..., keys, :].float(), new
    return (acc / total).to(q.dtype)


def bad(q, k, v, mask):
    return _kernel(q, k, v, mask, fixed=False)


def ok(q, k, v, mask):
    return _kernel(q, k, v, mask, fixed=True)


def example():
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 4, n, 64).half() for n in (32, 256, 256))
    return q, k, v, torch.full((32, 256), -torch.inf).triu(256 - 32 + 1).half()


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 4e-3)


def trigger():
    assert _right(ok, example())
    args = example()
    args[3][16:, :128] = -torch.inf
    assert bad(*args).isnan().any()
    assert _right(ok, args)
    assert not _right(bad, args)
