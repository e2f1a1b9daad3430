"""vllm-project/vllm#47303: the MXFP4 matmul masks the values of its last K tile but not their scales. A stray scale
byte of 0xff decodes to NaN, which survives multiplication by the masked zeros.

Chosen: one expert, no swizzle, a K tile of 128, and 0xff for every scale read past the end of a row.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import outputs_agree

BLOCK_K = 128
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _dequantize(packed, scales, dtype):
    values = E2M1.to(dtype)[torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()]
    factors = torch.where(scales == 255, torch.nan, torch.exp2(scales.to(dtype) - 127))
    return values * factors.repeat_interleave(32, -1)


def reference(x, packed, scales):
    return x @ _dequantize(packed, scales, x.dtype).T


def _kernel(x, packed, scales, fixed):
    size = x.shape[1]
    assert size % 32 == 0 and packed.shape[1] == size // 2 and scales.shape[1] == size // 32
    acc = torch.zeros(x.shape[0], packed.shape[0])
    for k in range(0, size, BLOCK_K):
        end, over = k + BLOCK_K, max(0, k + BLOCK_K - size)
        a = F.pad(x[:, k:end].float(), (0, over))
        w = F.pad(packed[:, k // 2 : end // 2], (0, over // 2))
        s = F.pad(scales[:, k // 32 : end // 32], (0, over // 32), value=0 if fixed else 255)
        acc += a @ _dequantize(w, s, torch.float32).T
    return acc.to(x.dtype)


def bad(x, packed, scales):
    return _kernel(x, packed, scales, fixed=False)


def ok(x, packed, scales):
    return _kernel(x, packed, scales, fixed=True)


def _inputs(m, n, k):
    torch.manual_seed(0)
    packed = torch.randint(0, 256, (n, k // 2), dtype=torch.uint8)
    return torch.randn(m, k, dtype=torch.bfloat16), packed, torch.randint(121, 126, (n, k // 32), dtype=torch.uint8)


def example():
    return _inputs(16, 64, 256)


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-2)
    args = _inputs(16, 64, 2880)
    assert not outputs_agree(reference, bad, args, 1e-2)
    assert outputs_agree(reference, ok, args, 1e-2)
