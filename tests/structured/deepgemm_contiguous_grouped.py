"""DeepGEMM's m-grouped contiguous bf16 GEMM. Each expert's rows are aligned to the M tile, so a tile reads only its
first entry of m_indices.
"""

import torch

BLOCK_M, BLOCK_K = 128, 64


def reference(a, b, m_indices):
    out = torch.zeros(a.shape[0], b.shape[1], dtype=a.dtype, device=a.device)
    for g in range(b.shape[0]):
        rows = m_indices == g
        out[rows] = a[rows] @ b[g].t()
    return out


def ok(a, b, m_indices):
    m, k = a.shape
    _, n, k2 = b.shape
    assert k == k2 and m_indices.shape == (m,) and m % BLOCK_M == 0 and k % 8 == 0
    assert a.dtype == b.dtype == torch.bfloat16 and m_indices.dtype == torch.int32
    assert a.is_contiguous() and b.is_contiguous() and m_indices.is_contiguous()
    group = m_indices[::BLOCK_M].long().clamp(min=0)
    tiles = a.view(-1, BLOCK_M, k)
    acc = torch.zeros(m // BLOCK_M, BLOCK_M, n, dtype=torch.float32, device=a.device)
    for s in range(0, k, BLOCK_K):
        acc += tiles[..., s : s + BLOCK_K].float() @ b[group, :, s : s + BLOCK_K].float().mT
    return acc.view(m, n).masked_fill(m_indices[:, None] < 0, 0).to(a.dtype)


def example():
    torch.manual_seed(0)
    m_indices = torch.full((512,), -1, dtype=torch.int32)
    for g, (start, count) in enumerate([(0, 100), (128, 160), (384, 128)]):
        m_indices[start : start + count] = g
    return torch.randn(512, 128).bfloat16(), torch.randn(4, 64, 128).bfloat16(), m_indices
