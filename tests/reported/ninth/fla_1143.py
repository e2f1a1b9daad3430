"""fla-org/flash-linear-attention#1143: log-linear attention loads the level scales for all the rows of a chunk, even
those past the end of the sequence. The output drops these rows, but the backward multiplies them by zero, so a NaN
that lies behind the scales gets into the gradients.

Chosen: only this change of the two in the fix; chunks of 64; earlier chunks are attended to directly, not through
states; memory past an allocation reads as zero; autograd supplies the backward.
"""

import torch

CHUNK = 64


def _levels(size):
    """Each pair's level: the bit length of the two positions' exclusive or."""
    position = torch.arange(size)
    return torch.frexp((position[:, None] ^ position).float()).exponent.long()


def _decay(g):
    g = g.transpose(1, 2)
    return g[..., None].expand(*g.shape, g.shape[-1]).tril(-1).cumsum(-2).exp().tril()


def reference(q, k, v, g, scales):
    length = q.shape[1]
    weight = scales.transpose(1, 2)[:, :, torch.arange(length)[:, None], _levels(length)]
    return torch.einsum("bhij,bjhd->bihd", (q @ k.mT)[:, None] * _decay(g) * weight, v)


def _dead_rows(scales, count, fixed):
    if fixed:
        return scales[:, -1:].expand(-1, count, -1, -1)
    batch, length, heads, levels = scales.shape
    memory = scales.as_strided((scales.untyped_storage().nbytes() // scales.element_size(),), (1,), 0)
    row = torch.arange(1, batch + 1)[:, None] * length + torch.arange(count)
    at = scales.storage_offset() + row[..., None] * heads * levels + torch.arange(heads * levels)
    return memory[at.clamp(max=len(memory) - 1)].masked_fill(at >= len(memory), 0).unflatten(-1, (heads, levels))


def _kernel(q, k, v, g, scales, fixed):
    assert q.ndim == 3 and q.shape == k.shape and v.shape[:3] == g.shape == scales.shape[:3]
    assert q.shape[:2] == v.shape[:2] and v.numel() > 0
    assert (g <= 0).all(), "the gates are logarithms of decays"
    length, dtype, levels = q.shape[1], v.dtype, scales.shape[-1]
    assert levels > (length - 1).bit_length(), "too few levels for this length"
    dead = -length % CHUNK
    scales = scales.contiguous()
    scales = torch.cat([scales, _dead_rows(scales.detach(), dead, fixed)], 1).float()
    q, k, v, g = (torch.cat([a, a.new_zeros(len(a), dead, *a.shape[2:])], 1).float() for a in (q, k, v, g))
    level = _levels(length + dead).clamp(max=levels - 1)
    weight = scales.transpose(1, 2)[:, :, torch.arange(length + dead)[:, None], level].tril()
    out = ((q @ k.mT)[:, None] * _decay(g) * weight) @ v.transpose(1, 2)
    return out.transpose(1, 2)[:, :length].to(dtype)


def _inputs(batch, length, heads, dim):
    q, k = (torch.randn(batch, length, dim) * dim**-0.25 for _ in range(2))
    v, g = torch.randn(batch, length, heads, dim), -0.1 * torch.rand(batch, length, heads)
    scales = torch.rand(batch, length, heads, (length - 1).bit_length() + 1)
    return tuple(a.requires_grad_() for a in (q, k, v, g, scales))


def bad(q, k, v, g, scales):
    return _kernel(q, k, v, g, scales, fixed=False)


def ok(q, k, v, g, scales):
    return _kernel(q, k, v, g, scales, fixed=True)


def example():
    torch.manual_seed(0)
    return _inputs(2, 128, 2, 64)


def _right(kernel, args):
    wide = [a.detach().double().requires_grad_(a.requires_grad) if a.is_floating_point() else a for a in args]
    got, want = kernel(*args), reference(*wide)
    upstream = torch.randn_like(got)
    got = got, *torch.autograd.grad(got, [a for a in args if a.requires_grad], upstream)
    want = want, *torch.autograd.grad(want, [a for a in wide if a.requires_grad], upstream.double())
    return all(torch.allclose(a.double(), b, rtol=1e-3, atol=1e-3) for a, b in zip(got, want, strict=True))


def trigger():
    assert _right(ok, example())
    *rest, scales = _inputs(1, 70, 4, 64)
    buffer = torch.cat([scales.detach(), torch.full_like(scales, torch.nan)], 1)
    args = *rest, buffer[:, :70].requires_grad_()
    assert _right(ok, args)
    assert not _right(bad, args)
