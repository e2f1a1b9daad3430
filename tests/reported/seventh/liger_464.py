"""linkedin/Liger-Kernel#464: the multimodal RoPE kernel addresses cos and sin as if they had no batch axis. With a
table per sample it takes the position modulo the length and steps between the three planes by one sample, so it
reads other rows.

Chosen: the tables hold only the half of the head that the kernel reads; q and k are not rotated in place.
"""

import torch


def reference(q, k, cos, sin, sections):
    def pick(table):
        return torch.cat([part[i] for i, part in enumerate(table.split(list(sections), -1))], -1)[:, None]

    def turn(x):
        a, b = x.chunk(2, -1)
        return torch.cat([a * c - b * s, b * c + a * s], -1)

    c, s = pick(cos), pick(sin)
    return turn(q), turn(k)


def _launch(x, cos, sin, sections, sign, fixed):
    batch, _, length, dim = x.shape
    half = dim // 2
    assert dim == 2 * sum(sections) and cos.shape == sin.shape == (3, batch, length, half)
    program, col = torch.arange(batch * length).view(batch, 1, length, 1), torch.arange(half)
    plane = (col >= sections[0]).long() + (col >= sections[0] + sections[1]).long()
    row = program + plane * batch * length if fixed else program % length + plane * length
    c, s = cos.flatten()[row * half + col].float(), sign * sin.flatten()[row * half + col].float()
    a, b = x[..., :half].float(), x[..., half:].float()
    return torch.cat([a * c - b * s, b * c + a * s], -1).to(x.dtype)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, cos, sin, sections, fixed):
        ctx.save_for_backward(cos, sin)
        ctx.sections, ctx.fixed = sections, fixed
        return tuple(_launch(x, cos, sin, sections, 1, fixed) for x in (q, k))

    @staticmethod
    def backward(ctx, dq, dk):
        cos, sin = ctx.saved_tensors
        return *(_launch(g, cos, sin, ctx.sections, -1, ctx.fixed) for g in (dq, dk)), None, None, None, None


def bad(q, k, cos, sin, sections):
    return _Rope.apply(q, k, cos, sin, sections, False)


def ok(q, k, cos, sin, sections):
    return _Rope.apply(q, k, cos, sin, sections, True)


def example():
    torch.manual_seed(0)
    q, k = torch.randn(2, 8, 32, 64, requires_grad=True), torch.randn(2, 2, 32, 64, requires_grad=True)
    angle = torch.randint(0, 32, (3, 2, 32, 1)) * 10000 ** (-torch.arange(32) / 32)
    return q, k, angle.cos(), angle.sin(), (8, 12, 12)


def _right(kernel, args):
    got, want = kernel(*args), reference(*(a.double() for a in args[:4]), args[4])
    up = [torch.randn_like(t) for t in got]
    grads = [torch.autograd.grad(out, args[:2], up) for out in (got, want)]
    return all(torch.allclose(a.double(), b.double(), atol=1e-5) for a, b in zip(got + grads[0], want + grads[1]))


def trigger():
    args = example()  # like the report, a batch with a table per sample
    assert _right(ok, args)
    assert not _right(bad, args)
