"""bitsandbytes' matmul_4bit with NF4 codes and nested 8-bit block scales. The weight is dequantised to the activation
dtype in both passes.
"""

import torch
import torch.nn.functional as F

kwargs = {"blocksize": 64}
NF4 = [
    -1.0,
    -0.6961928,
    -0.5250731,
    -0.3949175,
    -0.2844414,
    -0.1847734,
    -0.0910500,
    0.0,
    0.0795803,
    0.1609302,
    0.2461123,
    0.3379152,
    0.4407098,
    0.5626170,
    0.7229568,
    1.0,
]


def reference(x, packed, code, absmax_q, absmax_code, absmax_scale, offset, blocksize=64):
    absmax = absmax_code[absmax_q.long()] * absmax_scale.repeat_interleave(256)[: absmax_q.numel()] + offset
    nibbles = torch.stack([packed // 16, packed % 16], -1).long()
    weight = code[nibbles].reshape(-1, blocksize) * absmax[:, None]
    return F.linear(x, weight.reshape(packed.shape[0], -1).to(x.dtype))


def _dequantize(packed, code, absmax_q, absmax_code, absmax_scale, offset, blocksize, dtype):
    block = torch.arange(packed.numel(), device=packed.device).view(packed.shape) // (blocksize // 2)
    scale = absmax_code[absmax_q[block].long()] * absmax_scale[block >> 8] + offset
    w = torch.empty(packed.shape[0], packed.shape[1] * 2, dtype=dtype, device=packed.device)
    w[:, 0::2] = code[(packed >> 4).long()] * scale
    w[:, 1::2] = code[(packed & 15).long()] * scale
    return w.float()


class MatMul4Bit(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, blocksize, *state):
        ctx.save_for_backward(*state)
        ctx.blocksize = blocksize
        return (x.float() @ _dequantize(*state, blocksize, x.dtype).t()).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        w = _dequantize(*ctx.saved_tensors, ctx.blocksize, grad.dtype)
        return ((grad.float() @ w).to(grad.dtype),) + (None,) * 7


def ok(x, packed, code, absmax_q, absmax_code, absmax_scale, offset, blocksize=64):
    assert blocksize in (64, 128, 256, 512, 1024, 2048, 4096) and packed.numel() * 2 % blocksize == 0
    blocks = packed.numel() * 2 // blocksize
    assert packed.dtype == absmax_q.dtype == torch.uint8 and packed.is_contiguous()
    assert x.shape[-1] == 2 * packed.shape[1] and code.shape == (16,) and absmax_code.shape == (256,)
    assert absmax_q.shape == (blocks,) and absmax_scale.shape == (-(-blocks // 256),) and offset.dim() == 0
    assert code.dtype == absmax_code.dtype == absmax_scale.dtype == torch.float32
    return MatMul4Bit.apply(x, blocksize, packed, code, absmax_q, absmax_code, absmax_scale, offset)


def example():
    torch.manual_seed(0)
    return (
        torch.randn(16, 256).bfloat16().requires_grad_(),
        torch.randint(0, 256, (128, 128), dtype=torch.uint8),
        torch.tensor(NF4),
        torch.randint(0, 256, (512,), dtype=torch.uint8),
        torch.linspace(-1, 1, 256),
        torch.rand(2) * 0.01 + 0.01,
        torch.tensor(0.05),
    )
