"""pyg-lib's softmax_csr, the edge softmax of graph attention, with a backward from the saved output."""

import torch


def reference(src, ptr):
    bounds = ptr.tolist()
    return torch.cat([src[a:b].softmax(0) for a, b in zip(bounds, bounds[1:])])


def _segment_sum(x, seg, n):
    return x.new_zeros(n, x.shape[1]).index_add_(0, seg, x)[seg]


class SoftmaxCSR(torch.autograd.Function):
    @staticmethod
    def forward(ctx, src, ptr):
        n = ptr.numel() - 1
        seg = torch.searchsorted(ptr, torch.arange(src.shape[0], device=src.device), right=True) - 1
        top = src.new_full((n, src.shape[1]), -torch.inf).scatter_reduce_(0, seg[:, None].expand_as(src), src, "amax")
        e = (src - top[seg]).exp()
        out = e / _segment_sum(e, seg, n)
        ctx.save_for_backward(out, seg)
        ctx.n = n
        return out

    @staticmethod
    def backward(ctx, grad):
        out, seg = ctx.saved_tensors
        return out * (grad - _segment_sum(out * grad, seg, ctx.n)), None


def ok(src, ptr):
    assert src.dim() == 2 and src.dtype == torch.float32 and src.is_contiguous()
    assert ptr.dim() == 1 and ptr.dtype == torch.int64 and ptr.is_contiguous()
    return SoftmaxCSR.apply(src, ptr)


def example():
    torch.manual_seed(0)
    return torch.randn(128, 8, requires_grad=True), torch.tensor([0, 10, 11, 40, 40, 64, 100, 128])
