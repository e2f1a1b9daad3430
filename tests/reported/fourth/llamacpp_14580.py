"""ggml-org/llama.cpp#14580: with partial rotation, CUDA's RoPE copies the unrotated channels from the source at the
destination's contiguous offsets. A strided source, such as a view of fused QKV, gets the wrong values there.

Chosen: the adjacent-pair mode without YaRN, and Phi-2's 32 rotated channels of 80; memory past the storage is zero.
"""

import torch
import torch.nn.functional as F

kwargs = {"n_dims": 32}


def reference(x, positions, n_dims):
    wide = torch.promote_types(x.dtype, torch.float32)
    angle = positions[:, None, None] * 10000 ** -(torch.arange(0, n_dims, 2, dtype=wide) / n_dims)
    cos, sin = angle.cos().to(x.dtype), angle.sin().to(x.dtype)
    a, b = x[..., 0:n_dims:2], x[..., 1:n_dims:2]
    return torch.cat([torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2), x[..., n_dims:]], -1)


def _kernel(x, positions, n_dims, fixed):
    tokens, heads, dim = x.shape
    assert dim % 2 == 0 and n_dims % 2 == 0 and 0 < n_dims <= dim
    if x.stride(2) != 1:  # the kernel takes token and head strides only
        x = x.contiguous()
    memory = x.as_strided((x.untyped_storage().nbytes() // x.element_size() - x.storage_offset(),), (1,))
    memory = F.pad(memory, (0, max(0, x.numel() - len(memory))))
    source = memory.as_strided(x.shape, (x.stride(0), x.stride(1), 1))
    angle = positions[:, None, None] * 10000 ** -(torch.arange(0, n_dims, 2).float() / n_dims)
    a, b = source[..., 0:n_dims:2].float(), source[..., 1:n_dims:2].float()
    out = x.new_empty(x.shape)
    out[..., 0:n_dims:2] = a * angle.cos() - b * angle.sin()
    out[..., 1:n_dims:2] = a * angle.sin() + b * angle.cos()
    out[..., n_dims:] = (source if fixed else memory[: x.numel()].view(tokens, heads, dim))[..., n_dims:]
    return out


def bad(x, positions, n_dims):
    return _kernel(x, positions, n_dims, fixed=False)


def ok(x, positions, n_dims):
    return _kernel(x, positions, n_dims, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 8, 80), torch.arange(16, dtype=torch.int32)


def _error(fn, args):
    want = reference(*(a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in args), **kwargs)
    return ((fn(*args, **kwargs) - want).abs().max() / want.abs().max()).item()


def trigger():
    x, positions = example()
    assert _error(ok, (x, positions)) < 1e-5
    assert _error(bad, (x, positions)) < 1e-5
    args = torch.randn(16, 24, 80)[:, :8], positions
    assert _error(ok, args) < 1e-5
    assert _error(bad, args) > 0.1
