"""torchao's weight-only MXFP4 linear: packed E2M1 values with one E8M0 exponent per 32 weights, decoded by bit
operations inside the K loop.
"""

import torch

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]


def reference(x, blocks, scales):
    table = torch.tensor(E2M1, dtype=torch.float32, device=x.device)
    w = torch.stack([table[(blocks & 15).long()], table[(blocks >> 4).long()]], -1).flatten(2)
    w = w * torch.exp2(scales.float() - 127)[..., None]
    return x @ w.flatten(1).to(x.dtype).t()


def ok(x, blocks, scales):
    n, groups, width = blocks.shape
    assert width == 16 and scales.shape == (n, groups) and x.dim() == 2 and x.shape[1] == groups * 32
    assert x.dtype == torch.bfloat16 and blocks.dtype == scales.dtype == torch.uint8 and blocks.is_contiguous()
    acc = torch.zeros(x.shape[0], n, dtype=torch.float32, device=x.device)
    for g in range(0, groups, 4):
        byte = blocks[:, g : g + 4].int()
        code = torch.stack([byte & 15, byte >> 4], -1).flatten(2)
        exponent, mantissa = (code >> 1) & 3, code & 1
        bits = torch.where(exponent > 0, ((exponent + 126) << 23) | (mantissa << 22), mantissa * (126 << 23))
        value = bits.view(torch.float32) * (1 - 2 * (code >> 3))
        e = scales[:, g : g + 4, None].int()
        scale = torch.where(e > 0, e << 23, 1 << 22).view(torch.float32)
        acc += x[:, g * 32 : g * 32 + 128].float() @ (value * scale).flatten(1).to(x.dtype).float().t()
    return acc.to(x.dtype)


def example():
    torch.manual_seed(0)
    return (
        torch.randn(16, 256).bfloat16(),
        torch.randint(0, 256, (64, 8, 16), dtype=torch.uint8),
        torch.randint(118, 124, (64, 8), dtype=torch.uint8),
    )
