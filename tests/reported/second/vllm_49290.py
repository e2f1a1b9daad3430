"""vllm-project/vllm#49290: the multimodal rotary kernel always pairs the two halves of a head (NeoX style), also when
asked for adjacent pairs (GPT-J style).

Chosen: bf16; out of place; cos and sin already gathered from the three position axes. The example leaves the style
at its default, as a first test would.
"""

import torch

cell = {"dtype": "bf16", "autocast": "off"}


fixed = (2, 3)


def reference(q, k, cos, sin, is_neox_style=True):
    def rotate(x):
        a, b = x.chunk(2, -1) if is_neox_style else (x[..., ::2], x[..., 1::2])
        pair = a * cos[:, None] - b * sin[:, None], b * cos[:, None] + a * sin[:, None]
        return torch.cat(pair, -1) if is_neox_style else torch.stack(pair, -1).flatten(-2)

    return rotate(q), rotate(k)


def example(tokens=16, heads=4, kv_heads=2, half_dim=32):
    angle = torch.arange(tokens)[:, None] * 10000 ** (-torch.arange(half_dim) / half_dim)
    q, k = (torch.randn(tokens, n, 2 * half_dim, requires_grad=True) for n in (heads, kv_heads))
    return q, k, angle.cos(), angle.sin()


def _kernel(faulty, q, k, cos, sin, is_neox_style):
    with torch.autocast("cpu", enabled=False):
        q_out, k_out = reference(q.float(), k.float(), cos.float(), sin.float(), faulty or is_neox_style)
        return q_out.to(q.dtype), k_out.to(k.dtype)


def bad(q, k, cos, sin, is_neox_style=True):
    return _kernel(True, q, k, cos, sin, is_neox_style)


def ok(q, k, cos, sin, is_neox_style=True):
    return _kernel(False, q, k, cos, sin, is_neox_style)


def trigger():
    torch.manual_seed(0)
    args = [t.bfloat16() for t in example()]
    for neox in False, True:
        want = torch.cat(reference(*(t.double() for t in args), neox), 1)
        assert (torch.cat(ok(*args, neox), 1) - want).abs().max() < 0.03
        assert ((torch.cat(bad(*args, neox), 1) - want).abs().max() < 0.03) == neox
