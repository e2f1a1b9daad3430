"""ggml-org/llama.cpp#17875: the tile flash attention kernel multiplies queries and keys in FP16. With large activations
this overflows, although the softmax's result is well in range.

Chosen: no mask; each product is FP16 and their sum fp32; the fixed twin multiplies in fp32, where the merged change
gains range by scaling the queries down.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(q, k, v):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


def _kernel(q, k, v, fixed):
    assert q.ndim == 3 and k.shape == v.shape and q.shape[::2] == k.shape[::2] and k.numel() > 0
    assert q.dtype == k.dtype == v.dtype == torch.float16
    product = torch.float32 if fixed else torch.float16
    queries, keys = (q.float() * q.shape[-1] ** -0.5).to(product), k.to(product)
    scores = torch.zeros(len(q), q.shape[1], k.shape[1])
    for d in range(q.shape[-1]):
        scores += queries[:, :, None, d] * keys[:, None, :, d]
    return (scores.softmax(-1) @ v.float()).half()


def bad(q, k, v):
    return _kernel(q, k, v, fixed=False)


def ok(q, k, v):
    return _kernel(q, k, v, fixed=True)


def example():
    torch.manual_seed(0)
    return tuple(torch.randn(4, length, 64).half() for length in (8, 256, 256))


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 2e-3)


def trigger():
    assert _right(ok, example())
    q, k, v = example()
    q[..., 0], k[:, 3, 0] = 900, 700
    args = q, k, v
    assert _right(ok, args)
    assert not _right(bad, args)
