"""ROCm/aiter#2943: `rmsnorm2d_fwd` handed any input to a kernel written for a matrix. With a view of three
dimensions, such as the Q heads cut from a packed QKV projection, the kernel left the tensor and the GPU faulted. The
fix makes a contiguous matrix first and restores the shape afterwards.

Chosen: the kernel counts rows as elements over width and steps by the first stride; an allocation is rounded up to
512 bytes, and a load beyond that raises. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import raises_a, relative_error


def reference(x, weight, eps=1e-6):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight.float()).to(x.dtype)


def _load(t, offsets):
    """Read through t's pointer. The slack after the storage repeats its last element."""
    size, at = t.untyped_storage().nbytes(), t.storage_offset() + offsets
    if (at * t.element_size() >= -(-size // 512) * 512).any():
        raise RuntimeError("illegal memory access")
    memory = t.as_strided((size // t.element_size(),), (1,), 0)
    return memory[at.clamp(max=len(memory) - 1)]


def _kernel(x, weight, eps, fixed):
    shape, width = x.shape, x.shape[-1]
    assert x.dim() >= 2 and weight.shape == (width,)
    if fixed:
        x = x.reshape(-1, width).contiguous()
    rows = _load(x, torch.arange(x.numel() // width)[:, None] * x.stride(0) + torch.arange(width)).float()
    scale = torch.rsqrt((rows * rows).sum(1, keepdim=True) / width + eps)
    return (rows * scale * weight.float()).to(x.dtype).reshape(shape)


def bad(x, weight, eps=1e-6):
    return _kernel(x, weight, eps, False)


def ok(x, weight, eps=1e-6):
    return _kernel(x, weight, eps, True)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 128).bfloat16(), torch.randn(128).bfloat16()


def trigger():
    heads = (torch.randn(8, 6, 128).bfloat16()[:, :4], example()[1])
    for args in (example(), heads):
        assert relative_error(ok(*args), reference(*args)) < 1e-2
    assert raises_a(RuntimeError, bad, *heads)
