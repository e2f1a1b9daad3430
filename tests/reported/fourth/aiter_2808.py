"""ROCm/aiter#2808: the attention backward's first pass, which sums O * dO over each row, addresses dO with the strides
of O. A gradient in another layout, such as sequence-first, gives wrong dQ and dK.

Chosen: no mask, equal head counts, a contiguous O, tiles of 64 queries; memory past dO's storage reads as zero.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import worst_error


def reference(q, k, v):
    scores = torch.einsum("bqhd,bkhd->bhqk", q * q.shape[3] ** -0.5, k)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)


def _read_as_contiguous(t):
    memory = t.as_strided((t.untyped_storage().nbytes() // t.element_size() - t.storage_offset(),), (1,))
    return F.pad(memory, (0, t.numel() - len(memory))).view(t.shape)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, fixed):
        assert q.shape[2:] == k.shape[2:] == v.shape[2:] and k.shape[1] > 0
        qf, kf, vf = (t.float().transpose(1, 2) for t in (q, k, v))
        out = torch.cat([(tile * q.shape[3] ** -0.5 @ kf.mT).softmax(-1) @ vf for tile in qf.split(64, 2)], 2)
        ctx.save_for_backward(qf, kf, vf, out)
        ctx.fixed = fixed
        return out.transpose(1, 2).to(q.dtype, memory_format=torch.contiguous_format, copy=True)

    @staticmethod
    def backward(ctx, grad):
        q, k, v, out = ctx.saved_tensors
        loaded = grad if ctx.fixed else _read_as_contiguous(grad)
        delta = (out * loaded.float().transpose(1, 2)).sum(-1, keepdim=True)
        scale, dq, dk, dv = q.shape[3] ** -0.5, [], torch.zeros_like(k), torch.zeros_like(v)
        for tile, do, row_sum in zip(*(t.split(64, 2) for t in (q, grad.float().transpose(1, 2), delta))):
            p = (tile * scale @ k.mT).softmax(-1)
            ds = p * (do @ v.mT - row_sum) * scale
            dq.append(ds @ k)
            dk += ds.mT @ tile
            dv += p.mT @ do
        return *(t.transpose(1, 2).to(grad.dtype) for t in (torch.cat(dq, 2), dk, dv)), None


def bad(q, k, v):
    return _Attention.apply(q, k, v, False)


def ok(q, k, v):
    return _Attention.apply(q, k, v, True)


def example():
    torch.manual_seed(0)
    return tuple(torch.randn(2, 128, 4, 32).half().requires_grad_() for _ in range(3))


def trigger():
    args = example()
    grad = torch.randn(128, 2, 4, 32).half().transpose(0, 1)
    assert worst_error(reference, ok, args, grad.contiguous()) < 2e-3
    assert worst_error(reference, bad, args, grad.contiguous()) < 2e-3
    assert worst_error(reference, ok, args, grad) < 2e-3
    assert worst_error(reference, bad, args, grad) > 0.05
