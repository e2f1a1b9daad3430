"""unslothai/unsloth#3782: the in-place RoPE kernel should run on a copy of a non-contiguous tensor, but the check
names is_contiguous without calling it. A gradient with zero strides is rotated in memory that all its rows share.

Chosen: one tensor in place of Q and K. Both versions rotate a private image of the memory, so the caller's tensors
stay intact; memory past the tensor reads as zero, and all loads come before all stores.
"""

import torch

from tests.reported.comparing import worst_error


def reference(q, cos, sin):
    a, b = q.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def _rotate(t, cos, sin, fixed):
    if fixed:
        t = t.contiguous()
    strides = (*t.stride()[:3], 1)  # the kernel takes batch, head and token strides
    own, reach = (1 + sum((n - 1) * s for n, s in zip(t.shape, steps)) for steps in (t.stride(), strides))
    memory = t.new_zeros(max(own, reach))
    memory[:own] = t.as_strided((own,), (1,))
    address = torch.arange(len(memory)).as_strided(t.shape, strides)
    a, b = memory[address].float().chunk(2, -1)
    cos, sin = cos.float(), sin.float()
    memory[address] = torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(t.dtype)
    return memory.as_strided(t.shape, t.stride()).clone()


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, cos, sin, fixed):
        assert q.ndim == 4 and q.numel() > 0 and q.shape[3] % 2 == 0
        assert cos.shape == sin.shape == (q.shape[2], q.shape[3] // 2)
        ctx.save_for_backward(cos, sin)
        ctx.fixed = fixed
        return _rotate(q, cos, sin, fixed)

    @staticmethod
    def backward(ctx, grad):
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, -sin, ctx.fixed), None, None, None


def bad(q, cos, sin):
    return _Rope.apply(q, cos, sin, False)


def ok(q, cos, sin):
    return _Rope.apply(q, cos, sin, True)


def example():
    torch.manual_seed(0)
    angles = torch.arange(32)[:, None] * 10000 ** -(torch.arange(32) / 32)
    return torch.randn(2, 4, 32, 64).bfloat16().requires_grad_(), angles.cos().bfloat16(), angles.sin().bfloat16()


def trigger():
    args = example()
    grad = torch.randn_like(args[0])
    assert worst_error(reference, ok, args, grad) < 1e-2
    assert worst_error(reference, bad, args, grad) < 1e-2
    grad = grad.new_ones(()).expand_as(grad)  # what sum() sends back
    assert worst_error(reference, ok, args, grad) < 1e-2
    assert worst_error(reference, bad, args, grad) > 0.1
