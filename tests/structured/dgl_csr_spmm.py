"""DGL's u_mul_e_sum on a CSR graph, with edges split evenly between blocks. The backward is the transposed product
for the features and a sampled dot product for the edge weights.
"""

import torch
import torch.nn.functional as F


def reference(indptr, indices, weight, x):
    n = len(indptr) - 1
    rows = torch.arange(n).repeat_interleave(indptr.diff())
    dense = weight.float().new_zeros(n, len(x)).index_put((rows, indices), weight.float(), accumulate=True)
    return (dense @ x.float()).to(x.dtype)


def _spmm(dst, src, weight, x, n):
    acc = torch.zeros(n, x.shape[1])
    for e in range(0, len(src), 256):
        c = slice(e, e + 256)
        acc.index_add_(0, dst[c], x[src[c]].float() * weight[c, None].float())
    return acc.to(x.dtype)


class SpMM(torch.autograd.Function):
    @staticmethod
    def forward(ctx, indptr, indices, weight, x):
        rows = torch.searchsorted(indptr.contiguous(), torch.arange(len(indices)), right=True) - 1
        ctx.save_for_backward(rows, indices, weight, x)
        return _spmm(rows, indices, weight, x, len(indptr) - 1)

    @staticmethod
    def backward(ctx, dy):
        rows, indices, weight, x = ctx.saved_tensors
        dw = (dy[rows].float() * x[indices].float()).sum(-1).to(weight.dtype)
        return None, None, dw, _spmm(indices, rows, weight, dy, len(x))


def ok(indptr, indices, weight, x):
    assert indptr.dtype == indices.dtype and weight.dtype == x.dtype and weight.shape == indices.shape
    return SpMM.apply(indptr, indices, weight, x)


def example(nodes=100, edges=1000, dim=32):
    torch.manual_seed(0)
    indptr = F.pad(torch.randint(nodes, (edges,)).bincount(minlength=nodes).cumsum(0), (1, 0))
    weight, x = torch.rand(edges, requires_grad=True), torch.randn(nodes, dim, requires_grad=True)
    return indptr, torch.randint(nodes, (edges,)), weight, x
