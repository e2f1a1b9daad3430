"""linkedin/Liger-Kernel#477: the RoPE kernel finds its cosine and sine row from the position alone, so when the
tables have one entry per batch element, every element is rotated with the first one's.

Chosen: the tables hold only the half that the kernel reads; the results are new tensors.
"""

import torch


def reference(q, k, cos, sin):
    cos, sin = (torch.cat([t, t], -1)[:, None] for t in (cos, sin))
    half = q.shape[-1] // 2
    return tuple(x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin for x in (q, k))


def _rotate(x, cos, sin, fixed):
    batch, _, length, _ = x.shape
    program = torch.arange(batch * length)
    row = program if fixed and len(cos) > 1 else program % length
    cos, sin = (t.flatten(0, 1)[row, None].float() for t in (cos, sin))
    left, right = x.transpose(1, 2).flatten(0, 1).float().chunk(2, -1)
    out = torch.cat([left * cos - right * sin, right * cos + left * sin], -1)
    return out.to(x.dtype).unflatten(0, (batch, length)).transpose(1, 2).contiguous()


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, cos, sin, fixed):
        batch, _, length, size = q.shape
        assert q.dtype == k.dtype and q.dtype in (torch.float16, torch.bfloat16, torch.float32)
        assert len(k) == batch and k.shape[2:] == (length, size) and size % 2 == 0 and q.numel() > 0
        assert cos.shape == sin.shape and cos.shape[1:] == (length, size // 2) and len(cos) in (1, batch)
        assert not cos.requires_grad and not sin.requires_grad
        ctx.save_for_backward(cos, sin)
        ctx.fixed = fixed
        return _rotate(q, cos, sin, fixed), _rotate(k, cos, sin, fixed)

    @staticmethod
    def backward(ctx, dq, dk):
        cos, sin = ctx.saved_tensors
        return _rotate(dq, cos, -sin, ctx.fixed), _rotate(dk, cos, -sin, ctx.fixed), None, None, None


def bad(q, k, cos, sin):
    return _Rope.apply(q, k, cos, sin, False)


def ok(q, k, cos, sin):
    return _Rope.apply(q, k, cos, sin, True)


def _tables(positions):
    angles = positions[..., None] * 10000 ** (-torch.arange(32) / 32)
    return angles.cos(), angles.sin()


def example():
    q, k = torch.randn(2, 8, 32, 64, requires_grad=True), torch.randn(2, 2, 32, 64, requires_grad=True)
    return q, k, *_tables(torch.arange(32)[None])


def trigger():
    def right(kernel, *args):
        wide = [a.detach().double().requires_grad_() for a in args]
        got, want = kernel(*args), reference(*wide)
        grads = [torch.randn_like(g) for g in got]
        got += torch.autograd.grad(got, args[:2], grads)
        want += torch.autograd.grad(want, wide[:2], [g.double() for g in grads])
        return all(torch.allclose(g.double(), w, atol=1e-5) for g, w in zip(got, want))

    torch.manual_seed(0)
    q, k, cos, sin = example()
    assert right(ok, q, k, cos, sin)
    cos, sin = _tables(torch.arange(64).view(2, 32))
    assert right(ok, q, k, cos, sin) and not right(bad, q, k, cos, sin)
