"""ROCm/aiter#3158: Triton flash attention gave wrong gradients under a sliding window, with no error. The backward pass
had no support for the window and ignored the argument.

Chosen: causal self-attention with a left window, which the forward pass honours; the pull request only refuses the
case, whereas the fixed version here applies the window so that it has an answer to compare; the example has no window,
the default. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

BLOCK = 32
kwargs = {"window_left": -1}


def _hidden(length, window_left):
    distance = torch.arange(length)[:, None] - torch.arange(length)
    return (distance < 0) | (distance > window_left) if window_left >= 0 else distance < 0


def reference(q, k, v, window_left=-1):
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * q.shape[-1] ** -0.5
    p = scores.masked_fill(_hidden(q.shape[1], window_left), float("-inf")).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", p, v.float()).to(q.dtype)


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, window_left, fixed):
        assert q.dim() == 4 and q.shape == k.shape == v.shape and q.dtype == k.dtype == v.dtype and window_left >= -1
        q32, k32, v32 = (x.float().transpose(1, 2) for x in (q, k, v))
        hidden = _hidden(q.shape[1], window_left)
        out, lse = torch.empty(q32.shape), torch.empty(*q32.shape[:3], 1)
        for start in range(0, q.shape[1], BLOCK):
            rows = slice(start, start + BLOCK)
            scores = (q32[:, :, rows] @ k32.mT * q.shape[-1] ** -0.5).masked_fill(hidden[rows], float("-inf"))
            lse[:, :, rows] = scores.logsumexp(-1, keepdim=True)
            out[:, :, rows] = scores.softmax(-1) @ v32
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.window_left = window_left if fixed else -1
        return out.transpose(1, 2).to(q.dtype, copy=True, memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx, dout):
        q, k, v, out, lse = ctx.saved_tensors
        q32, k32, v32, dout = (x.float().transpose(1, 2) for x in (q, k, v, dout))
        scale, hidden = q.shape[-1] ** -0.5, _hidden(q.shape[1], ctx.window_left)
        delta = (out * dout).sum(-1, keepdim=True)
        dq, dk, dv = (torch.zeros(q32.shape) for _ in range(3))
        for start in range(0, q.shape[1], BLOCK):
            rows = slice(start, start + BLOCK)
            scores = (q32[:, :, rows] @ k32.mT * scale).masked_fill(hidden[rows], float("-inf"))
            p = (scores - lse[:, :, rows]).exp()
            ds = p * (dout[:, :, rows] @ v32.mT - delta[:, :, rows]) * scale
            dq[:, :, rows] = ds @ k32
            dk += ds.mT @ q32[:, :, rows]
            dv += p.mT @ dout[:, :, rows]
        return *(grad.transpose(1, 2).to(q.dtype) for grad in (dq, dk, dv)), None, None


def bad(q, k, v, window_left=-1):
    return _Flash.apply(q, k, v, window_left, False)


def ok(q, k, v, window_left=-1):
    return _Flash.apply(q, k, v, window_left, True)


def example():
    torch.manual_seed(0)
    return tuple(torch.randn(2, 64, 2, 64).half().requires_grad_() for _ in range(3))


def _with_grads(fn, args, **options):
    args = [a.detach().clone().requires_grad_(a.requires_grad) for a in args]
    out = fn(*args, **options)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(7)).to(out.dtype)
    return (out, *torch.autograd.grad(out, [a for a in args if a.requires_grad], upstream))


def trigger():
    args = example()
    assert relative_error(_with_grads(ok, args), _with_grads(reference, args)) < 2e-3
    want = _with_grads(reference, args, window_left=16)
    assert relative_error(_with_grads(ok, args, window_left=16), want) < 2e-3
    got = _with_grads(bad, args, window_left=16)
    assert relative_error(got[0], want[0]) < 2e-3 and relative_error(got[1:], want[1:]) > 0.2
