"""spconv's implicit-GEMM sparse convolution. The pair table gives the input voxel for each filter tap and output
voxel, or -1 where there is none.
"""

import torch
import torch.nn.functional as F


def reference(features, weight, pairs, bias):
    gathered = F.pad(features.float(), (0, 0, 1, 0))[pairs.long() + 1]
    return (torch.einsum("tni,oti->no", gathered, weight.float()) + bias.float()).to(features.dtype)


def ok(features, weight, pairs, bias):
    assert features.shape[1] == weight.shape[2] and len(pairs) == weight.shape[1] and pairs.dtype == torch.int32
    out = features.new_empty(pairs.shape[1], len(weight))
    for m in range(0, len(out), 128):
        tile = pairs[:, m : m + 128]
        acc = torch.zeros(tile.shape[1], len(weight))
        for tap in (tile >= 0).any(1).nonzero()[:, 0].tolist():
            a = torch.where(tile[tap, :, None] >= 0, features[tile[tap].clamp_min(0)], 0)
            acc = acc + a.float() @ weight[:, tap].float().T
        out[m : m + 128] = acc + bias.float()
    return out


def example(voxels=200, cin=32, cout=64):
    torch.manual_seed(0)
    xyz = torch.stack(torch.unravel_index(torch.randperm(1000)[:voxels], (10, 10, 10)))
    grid = torch.full((12, 12, 12), -1, dtype=torch.int32)
    grid[tuple(xyz + 1)] = torch.arange(voxels).int()
    pairs = torch.stack([grid[tuple(xyz + tap[:, None])] for tap in torch.cartesian_prod(*[torch.arange(3)] * 3)])
    return torch.randn(voxels, cin).half(), (torch.randn(cout, 27, cin) / 10).half(), pairs, torch.randn(cout).half()
