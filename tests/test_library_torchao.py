"""torchao's known issues, shown without the suite. When one of these fails, the library may have been fixed."""

import pytest
import torch

pytest.importorskip("torchao")


def test_float8_linear_rounds_an_fp32_weights_gradient():
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear

    layer = Float8Linear.from_float(torch.nn.Linear(32, 32, bias=False), Float8LinearConfig(emulate=True))
    layer(torch.randn(32, 32).bfloat16()).backward(torch.randn(32, 32).bfloat16())
    assert layer.weight.grad.equal(layer.weight.grad.bfloat16().float())


def test_nvfp4_turns_a_tensor_of_zeros_into_nan():
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    zeros = torch.zeros(16, 16)
    narrow = NVFP4Tensor.to_nvfp4(zeros, per_tensor_scale=per_tensor_amax_to_scale(zeros.abs().max()))
    assert narrow.dequantize(torch.float32).isnan().all()
