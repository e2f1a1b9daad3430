"""ROCm/aiter#4467: fused RMSNorm and FP4 quantisation bounds a row's stores as if each value took a byte, where two
share one. Threads beyond the row's end write into the next row, and those of the last row write past the output.

Chosen: no residual; spare threads store zeros; rows finish in order, so only the last row's spill survives, as far as
the output's storage reaches; the reference shares the kernel's fp32 quantiser, with a power-of-two scale for each 32
values.
"""

import torch
from torch.nn.functional import pad

WIDTHS = (512, 1024, 2048, 4096, 6144, 8192)
in_place = ("out",)


def _quantise(x, weight, eps):
    x = x.float().contiguous()
    groups = (x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + eps) * weight.float()).unflatten(1, (-1, 32))
    exponent = (groups.abs().amax(2, keepdim=True) / 6).log2().ceil().clamp(-126, 127)
    borders = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])
    codes = (torch.bucketize(groups.abs() / exponent.exp2(), borders) + 8 * (groups < 0)).flatten(1)
    return (codes[:, ::2] | codes[:, 1::2] << 4).byte(), (exponent[..., 0] + 127).byte()


def reference(out, x, weight, eps=1e-6):
    packed, scales = _quantise(x, weight, eps)
    return out.copy_(packed), scales


def _kernel(out, x, weight, eps, fixed):
    assert x.ndim == 2 and x.dtype == weight.dtype and x.dtype in (torch.float16, torch.bfloat16) and eps > 0
    rows, n = x.shape
    assert rows > 0 and 0 < n <= 8192 and n % 32 == 0 and weight.shape == (n,)
    assert out.dtype == torch.uint8 and out.shape == (rows, n // 2) and out.is_contiguous()
    packed, scales = _quantise(x, weight, eps)
    stored = min(next(w for w in WIDTHS if n <= w) // 2, n // 2 if fixed else n)
    memory = out.as_strided((out.untyped_storage().nbytes() - out.storage_offset(),), (1,))
    for row, data in enumerate(pad(packed, (0, stored - n // 2))):
        target = memory[row * n // 2 : row * n // 2 + stored]
        target.copy_(data[: len(target)])
    return out, scales


def bad(out, x, weight, eps=1e-6):
    return _kernel(out, x, weight, eps, fixed=False)


def ok(out, x, weight, eps=1e-6):
    return _kernel(out, x, weight, eps, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.zeros(8, 512, dtype=torch.uint8), torch.randn(8, 1024).bfloat16(), torch.randn(1024).bfloat16()


def _right(kernel, x, weight):
    want, got = (torch.full((len(x) + 1, x.shape[1] // 2), 165, dtype=torch.uint8) for _ in range(2))
    scales = reference(want[:-1], x, weight)[1]
    return torch.equal(kernel(got[:-1], x, weight)[1], scales) and torch.equal(got, want)


def trigger():
    assert _right(ok, *example()[1:])
    args = torch.randn(4, 2880).bfloat16(), torch.randn(2880).bfloat16()
    assert _right(ok, *args)
    assert not _right(bad, *args)
