"""fla-org/flash-linear-attention#1142: log-linear attention gathers level_scales for the dead rows of a partial last
chunk too, from beyond the end of the sequence. They are multiplied by zero, which hides only finite values.

Chosen: the fault is as the fix (#1143) shows it, leaving out the gate-gradient term that the fix calls latent; memory
beyond the tensor's storage reads as zero; no initial state; autograd supplies the backward.
"""

import torch
import torch.nn.functional as F

CHUNK = 64


def _levels(length):
    """For each pair of tokens, the bit length of the XOR of their positions."""
    index = torch.arange(length)
    return torch.frexp((index[:, None] ^ index).double()).exponent.long()


def _weights(total, scales):
    length = total.shape[-1]
    decay = (total[..., None] - total[..., None, :]).tril().exp().tril()
    return decay * scales.gather(-1, _levels(length).clamp(max=scales.shape[-1] - 1).expand_as(decay)).tril()


def reference(q, k, v, g, level_scales):
    q, k, v, g, level_scales = (x.transpose(1, 2) for x in (q, k, v, g, level_scales))
    return ((q @ k.mT * _weights(g.cumsum(-1), level_scales)) @ v).transpose(1, 2)


def _rows_behind(scales, count):
    batch, length, heads, levels = scales.shape
    stored = scales.untyped_storage().nbytes() // scales.element_size() - scales.storage_offset()
    row = heads * levels
    memory = torch.cat([scales.detach().as_strided((stored,), (1,)), scales.new_zeros(count * row)])
    return memory.as_strided((batch, count, heads, levels), (length * row, row, levels, 1), length * row)


def _kernel(q, k, v, g, level_scales, fixed):
    batch, length, _, _ = v.shape
    assert q.shape == k.shape and q.shape[:3] == (batch, length, 1) and length > 0
    assert g.shape == level_scales.shape[:3] == v.shape[:3] and level_scales.shape[3] > (length - 1).bit_length()
    dtype, dead, scales = v.dtype, -length % CHUNK, level_scales.contiguous()
    tail = scales[:, -1:].detach().expand(-1, dead, -1, -1) if fixed else _rows_behind(scales, dead)
    padded = [F.pad(x, (0, 0, 0, 0, 0, dead)) for x in (q, k, v, g[..., None], scales)] + [torch.cat([scales, tail], 1)]
    states, out = {}, []
    for qc, kc, vc, gc, masked, gathered in zip(*(x.float().transpose(1, 2).split(CHUNK, 2) for x in padded)):
        total = gc.cumsum(2)
        acc = (qc @ kc.mT * _weights(total[..., 0], gathered)) @ vc
        for level, state in states.items():
            acc = acc + masked[..., level, None] * total.exp() * (qc @ state)
        out.append(acc)
        states = {level: state * total[:, :, -1:].exp() for level, state in states.items()}
        carry, level = (kc * (total[:, :, -1:] - total).exp()).mT @ vc, CHUNK.bit_length()
        while level in states:
            carry, level = carry + states.pop(level), level + 1
        states[level] = carry
    return torch.cat(out, 2)[:, :, :length].transpose(1, 2).to(dtype)


def bad(q, k, v, g, level_scales):
    return _kernel(q, k, v, g, level_scales, fixed=False)


def ok(q, k, v, g, level_scales):
    return _kernel(q, k, v, g, level_scales, fixed=True)


def example():
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 128, 1, 64), torch.randn(2, 128, 1, 64), torch.randn(2, 128, 2, 32)
    g, level_scales = -0.1 * torch.rand(2, 128, 2), torch.randn(2, 128, 2, 8)
    return tuple(t.requires_grad_() for t in (q, k, v, g, level_scales))


def _right(kernel, args):
    wide = [a.detach().double().requires_grad_(a.requires_grad) if a.is_floating_point() else a for a in args]
    got, want = kernel(*args), reference(*wide)
    upstream = torch.randn_like(got)
    got = (got, *torch.autograd.grad(got, [a for a in args if a.requires_grad], upstream))
    want = (want, *torch.autograd.grad(want, [a for a in wide if a.requires_grad], upstream.double()))
    return all(torch.allclose(a.double(), b, rtol=1e-3, atol=1e-3) for a, b in zip(got, want))


def trigger():
    assert _right(ok, example())
    q, k, v, g, scales = (t.detach()[:1, :100].clone() for t in example())
    pool = torch.full((1, 128, 2, 8), torch.nan)  # what an earlier tensor left behind
    pool[:, :100] = scales
    args = tuple(t.requires_grad_() for t in (q, k, v, g, pool[:, :100]))
    assert _right(ok, args)
    assert not _right(bad, args)
