"""torch_scatter's segment_coo with mean reduction. The index is sorted, so a segmented shuffle scan reduces each warp
and the last lane of each run adds to the output.
"""

import torch
import torch.nn.functional as F

kwargs = {"dim_size": 16}


def reference(src, index, dim_size):
    total = torch.zeros(dim_size, src.shape[1], dtype=torch.float32, device=src.device).index_add(0, index, src.float())
    return (total / torch.bincount(index, minlength=dim_size).clamp(min=1)[:, None]).to(src.dtype)


def ok(src, index, dim_size):
    assert src.dim() == 2 and index.shape == src.shape[:1] and index.dtype == torch.int64
    n, d = src.shape
    pad = -n % 32
    val = F.pad(F.pad(src.float(), (0, 1), value=1.0), (0, 0, 0, pad)).reshape(-1, 32, d + 1)
    idx = F.pad(index, (0, pad), value=dim_size).reshape(-1, 32)
    for step in (1, 2, 4, 8, 16):
        same = (idx[:, step:] == idx[:, :-step])[..., None]
        val = val + F.pad(torch.where(same, val[:, :-step], 0), (0, 0, step, 0))
    last = F.pad(idx[:, 1:] != idx[:, :-1], (0, 1), value=True)
    acc = val.new_zeros(dim_size + 1, d + 1).index_add(0, idx[last], val[last])[:dim_size]
    return (acc[:, :d] / acc[:, d:].clamp(min=1)).to(src.dtype)


def example():
    torch.manual_seed(0)
    return torch.randn(256, 32).half(), torch.randint(0, 16, (256,)).sort().values
