"""ggml-org/llama.cpp#10021: the CUDA wrapper copies a non-contiguous quantised matrix to a packed buffer, but the MMQ
kernel still stepped from row to row by the stride of the original. The fix uses the packed row length.

Chosen: Q8_0, held as one tensor of codes and one of scales, where the codes' row stride stands for that of the blocks;
the quantisation of the activations is left out; reads past the buffer see zeros. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

QK = 32


def reference(codes, scales, x):
    return x.float() @ (codes.float() * scales.float().repeat_interleave(QK, -1)).mT


def _kernel(codes, scales, x, fixed):
    batch, rows, width = codes.shape
    assert codes.dtype == torch.int8 and width % QK == 0 and scales.shape == (batch, rows, width // QK)
    assert x.shape[0] == batch and x.shape[2] == width and codes.stride(2) == 1 and codes.stride(1) % QK == 0
    blocks = width // QK
    packed_codes = torch.nn.functional.pad(codes.float().reshape(batch, rows * blocks, QK), (0, 0, 0, 1))
    packed_scales = torch.nn.functional.pad(scales.float().reshape(batch, rows * blocks), (0, 1))
    stride = blocks if fixed else codes.stride(1) // QK
    acc = torch.zeros(batch, x.shape[1], rows)
    for i, part in enumerate(x.float().split(QK, 2)):
        at = (torch.arange(rows) * stride + i).clamp(max=rows * blocks)
        acc = acc + part @ packed_codes[:, at].mT * packed_scales[:, None, at]
    return acc


def bad(codes, scales, x):
    return _kernel(codes, scales, x, False)


def ok(codes, scales, x):
    return _kernel(codes, scales, x, True)


def example():
    torch.manual_seed(0)
    codes = torch.randint(-127, 128, (3, 16, 256), dtype=torch.int8)
    return codes, ((torch.rand(3, 16, 8) + 1) / 254).half(), torch.rand(3, 16, 256) * 2 - 1


def trigger():
    codes, scales, x = example()
    assert relative_error(ok(codes, scales, x), reference(codes, scales, x)) < 1e-5
    args = *(t.transpose(0, 1).contiguous().transpose(0, 1) for t in (codes, scales)), x
    assert relative_error(ok(*args), reference(*args)) < 1e-5
    assert relative_error(bad(*args), reference(*args)) > 0.5
