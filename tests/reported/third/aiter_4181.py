"""ROCm/aiter#4181: when K does not fill its tiles, the batched FP4 matmul masks the activations against the packed
length of the weights, which is half of K, and so drops the second half of each dot product.

Chosen: the activations stay unquantised, a tile is K's next power of two up to 256, and the report's other fault, an
unmasked read of scales, is left out.
"""

import torch

from tests.reported.comparing import outputs_agree

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _dequantize(packed, scales, dtype):
    values = E2M1.to(dtype)[torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()]
    factors = torch.where(scales == 255, torch.nan, torch.exp2(scales.to(dtype) - 127))
    return values * factors.repeat_interleave(32, -1)


def reference(x, packed, scales):
    return x @ _dequantize(packed, scales, x.dtype).mT


def _kernel(x, packed, scales, fixed):
    size, packed_size = x.shape[-1], packed.shape[-1]
    assert size > 0 and size % 32 == 0 and size == 2 * packed_size and scales.shape[-1] == size // 32
    block = min(256, 1 << (size - 1).bit_length())
    acc = torch.zeros(*x.shape[:2], packed.shape[1])
    for k in range(0, size, block):
        end = min(k + block, size)
        a = x[..., k:end].float()
        if size % block:
            a = torch.where(torch.arange(k, end) < (2 * packed_size if fixed else packed_size), a, 0.0)
        acc += a @ _dequantize(packed[..., k // 2 : end // 2], scales[..., k // 32 : end // 32], torch.float32).mT
    return acc.to(x.dtype)


def bad(x, packed, scales):
    return _kernel(x, packed, scales, fixed=False)


def ok(x, packed, scales):
    return _kernel(x, packed, scales, fixed=True)


def _inputs(k):
    torch.manual_seed(0)
    packed = torch.randint(0, 256, (2, 64, k // 2), dtype=torch.uint8)
    scales = torch.randint(121, 126, (2, 64, k // 32), dtype=torch.uint8)
    return torch.randn(2, 16, k, dtype=torch.bfloat16), packed, scales


def example():
    return _inputs(256)


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-2)
    args = _inputs(192)
    assert not outputs_agree(reference, bad, args, 1e-2)
    assert outputs_agree(reference, ok, args, 1e-2)
