"""xformers' scaled_index_add for stochastic depth: adds the LayerScale-weighted branch to the residual in place, at
distinct batch indices.
"""

import torch

kwargs = {"alpha": 1.5}
in_place = ("x",)


def reference(x, index, source, scaling, alpha=1.0):
    return x.copy_(x.float().index_add(0, index, source.float() * scaling.float(), alpha=alpha))


def ok(x, index, source, scaling, alpha=1.0):
    if not (x.ndim == source.ndim == 3 and x.shape[1:] == source.shape[1:]):
        raise ValueError("x and source must be 3-D with the same rows and columns")
    if index.ndim != 1 or index.shape[0] != source.shape[0] or source.shape[0] > x.shape[0]:
        raise ValueError("expected one index per source sample, and no more than x has")
    if x.stride() != source.stride():
        raise ValueError("x and source must have the same strides")
    if scaling.shape != (x.shape[2],):
        raise ValueError("scaling must have one value per column")
    for c in range(0, x.shape[2], 128):
        cols = slice(c, c + 128)
        update = alpha * scaling[cols].float() * source[:, :, cols].float()
        x[index, :, cols] = (x[index, :, cols].float() + update).to(x.dtype)
    return x


def example():
    torch.manual_seed(0)
    batch, kept, rows, dim = 8, 5, 17, 192
    x, source = torch.randn(batch, rows, dim).half(), torch.randn(kept, rows, dim).half()
    return x, torch.randperm(batch)[:kept], source, torch.randn(dim).half()
