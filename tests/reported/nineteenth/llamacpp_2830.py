"""ggml-org/llama.cpp#2830: the CUDA RoPE kernel took its input to be contiguous, and Falcon gave it queries and keys
that were views of one fused projection. The fix copies them to contiguous memory first.

Chosen: the NeoX pairing over (tokens, heads, width), with positions counted from n_past; the copy is made inside the
op; reads past the storage see zeros. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error


def reference(x, n_past, freq_base=10000.0):
    half = x.shape[2] // 2
    angle = (n_past + torch.arange(len(x)))[:, None, None] * freq_base ** (-torch.arange(half) / half)
    first, second = x.float().chunk(2, -1)
    cos, sin = angle.cos(), angle.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(x.dtype)


def _kernel(x, n_past, freq_base, fixed):
    assert x.dim() == 3 and x.shape[2] % 2 == 0 and x.dtype == torch.float32
    x = x.contiguous() if fixed else x
    tokens, heads, width = x.shape
    left = min(x.untyped_storage().nbytes() // x.element_size() - x.storage_offset(), x.numel())
    memory = torch.cat([x.as_strided((left,), (1,)), x.new_zeros(x.numel() - left)])
    row, column, half = torch.arange(tokens * heads)[:, None], torch.arange(width // 2), width // 2
    theta = (n_past + row // heads) * freq_base ** (-column / half)
    at, out = row * width + column, torch.empty_like(memory)
    out[at] = memory[at] * theta.cos() - memory[at + half] * theta.sin()
    out[at + half] = memory[at] * theta.sin() + memory[at + half] * theta.cos()
    return out.view(x.shape)


def bad(x, n_past, freq_base=10000.0):
    return _kernel(x, n_past, freq_base, False)


def ok(x, n_past, freq_base=10000.0):
    return _kernel(x, n_past, freq_base, True)


def example():
    torch.manual_seed(0)
    return torch.randn(10, 8, 64), 5


def trigger():
    assert relative_error(ok(*example()), reference(*example())) < 1e-5
    queries = torch.randn(10, 8 + 2, 64)[:, :8]
    assert relative_error(ok(queries, 5), reference(queries, 5)) < 1e-5
    assert relative_error(bad(queries, 5), reference(queries, 5)) > 0.5
