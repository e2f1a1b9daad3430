"""FBGEMM's jagged_dense_bmm: each jagged segment is multiplied by its own dense matrix, on a grid sized by max_len."""

import torch

kwargs = {"max_len": 64}


def reference(values, offsets, dense, max_len):
    return torch.cat([values[offsets[b] : offsets[b + 1]] @ dense[b] for b in range(dense.shape[0])])


def _padded(x, rows, live):
    out = torch.zeros(*live.shape, x.shape[1], dtype=torch.float32, device=x.device)
    out[live] = x[rows[live]].float()
    return out


def _jagged(padded, rows, live, like):
    out = like.new_zeros(like.shape[0], padded.shape[-1])
    out[rows[live]] = padded[live].to(like.dtype)
    return out


class JaggedBmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, offsets, dense, max_len):
        rows = offsets[:-1, None] + torch.arange(max_len, device=values.device)
        live = rows < offsets[1:, None]
        ctx.save_for_backward(values, dense, rows, live)
        x = _padded(values, rows, live)
        acc = sum(x[..., k : k + 32] @ dense[:, k : k + 32].float() for k in range(0, x.shape[-1], 32))
        return _jagged(acc, rows, live, values)

    @staticmethod
    def backward(ctx, grad):
        values, dense, rows, live = ctx.saved_tensors
        g = _padded(grad, rows, live)
        d_dense = _padded(values, rows, live).mT @ g
        return _jagged(g @ dense.float().mT, rows, live, values), None, d_dense.to(dense.dtype), None


def ok(values, offsets, dense, max_len):
    assert values.dim() == 2 and dense.dim() == 3 and values.shape[1] == dense.shape[1]
    assert offsets.shape == (dense.shape[0] + 1,) and offsets.dtype == torch.int64 and values.dtype == dense.dtype
    return JaggedBmm.apply(values, offsets, dense, max_len)


def example():
    torch.manual_seed(0)
    return (
        torch.randn(128, 64).bfloat16().requires_grad_(),
        torch.tensor([0, 20, 84, 96, 128]),
        torch.randn(4, 64, 32).bfloat16().requires_grad_(),
    )
