"""SGLang's grammar bitmask kernel: tokens whose bit is clear get a logit of minus infinity, in the listed rows only."""

import torch

in_place = ("logits",)


def reference(logits, bitmask, indices):
    token = torch.arange(logits.shape[1], device=logits.device)
    for row in indices.tolist():
        allowed = (bitmask[row, token // 32].long() >> (token % 32)) & 1
        logits[row] = logits[row].masked_fill(allowed == 0, float("-inf"))
    return logits


def ok(logits, bitmask, indices):
    b, vocab = logits.shape
    assert bitmask.dtype == indices.dtype == torch.int32 and indices.dim() == 1
    assert bitmask.shape == (b, (vocab + 31) // 32) and logits.stride(1) == 1 and bitmask.stride(1) == 1
    rows = indices.long()
    lanes = torch.arange(32, dtype=torch.int32, device=logits.device)
    for s in range(0, vocab, 4096):
        tile = logits[rows, s : s + 4096]
        banned = ((bitmask[rows, s // 32 : s // 32 + 128, None] >> lanes) & 1).flatten(1) == 0
        logits[rows, s : s + 4096] = torch.where(banned[:, : tile.shape[1]], -torch.inf, tile)
    return logits


def example():
    torch.manual_seed(0)
    return (
        torch.randn(8, 1024).bfloat16(),
        torch.randint(-(2**31), 2**31, (8, 32)).int(),
        torch.tensor([0, 2, 3, 6], dtype=torch.int32),
    )
