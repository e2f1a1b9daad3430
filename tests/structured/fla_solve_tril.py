"""flash-linear-attention's solve_tril: the inverse of I + A for strictly lower triangular chunks, by forward
substitution in 16 by 16 blocks and a block merge.
"""

import torch
import torch.nn.functional as F


def reference(a):
    eye = torch.eye(a.shape[-1], dtype=torch.float32, device=a.device)
    return torch.linalg.inv(eye + a.float()).to(a.dtype)


def ok(a):
    n = a.shape[-1]
    assert a.dim() == 5 and a.shape[-2] == n and n in (16, 32, 64)
    x = a.float()
    diag = -torch.stack([x[..., s : s + 16, s : s + 16] for s in range(0, n, 16)]).tril(-1)
    for i in range(2, 16):
        row = diag[..., i, :]
        diag[..., i, :] = row + (row[..., None] * diag).sum(-2)
    diag = diag + torch.eye(16, dtype=torch.float32, device=a.device)
    inv = diag[0]
    for j in range(1, n // 16):
        below = -diag[j] @ (x[..., 16 * j : 16 * j + 16, : 16 * j] @ inv)
        inv = torch.cat([F.pad(inv, (0, 16)), torch.cat([below, diag[j]], -1)], -2)
    return inv.to(a.dtype)


def example():
    torch.manual_seed(0)
    k = F.normalize(torch.randn(2, 2, 2, 64, 64), dim=-1)
    return ((k @ k.mT).tril(-1),)
