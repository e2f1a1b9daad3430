"""torchao's known issues, shown without the suite. When one of these fails, the library may have been fixed."""

import copy

import pytest
import torch

from .support import alone, text_of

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


def test_a_quantised_linear_is_judged_with_its_own_weights():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    reference, x = torch.nn.Linear(32, 16).requires_grad_(False), torch.randn(8, 32)
    quantize_(kernel := copy.deepcopy(reference), Int8WeightOnlyConfig())
    reference.weight.copy_(kernel.weight.dequantize())
    assert alone(kernel, reference, (x,)).ok
    kernel.weight.scale.mul_(5)
    assert "weight is of the class Int8Tensor in the kernel" in text_of(alone(kernel, reference, (x,)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_float8_tensor_turns_a_row_of_zeros_into_nan(dtype):
    from torchao.quantization import Float8Tensor, PerRow

    narrow = Float8Tensor.from_hp(torch.zeros(2, 16, dtype=dtype), granularity=PerRow())
    assert narrow.qdata.isnan().all()
    assert not narrow.scale.any()


def test_a_float8_tensor_works_its_scale_out_in_half_precision():
    from torchao.quantization import Float8Tensor, PerRow

    scale = Float8Tensor.from_hp(torch.randn(64, 16).bfloat16(), granularity=PerRow()).scale
    assert scale.dtype == torch.float32
    assert scale.equal(scale.bfloat16().float())


def test_int8_weights_overflow_fp16_before_they_are_scaled():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    plain, x = torch.nn.Linear(256, 64, bias=False).half(), 300 * torch.randn(4, 256).half()
    quantize_(layer := copy.deepcopy(plain), Int8WeightOnlyConfig(set_inductor_config=False))
    assert plain(x).isfinite().all()
    assert layer(x).isinf().any()


def test_float8_weights_do_not_follow_a_cast_of_their_layer():
    from torchao.quantization import Float8WeightOnlyConfig, quantize_

    quantize_(layer := torch.nn.Linear(32, 16, bias=False), Float8WeightOnlyConfig(set_inductor_config=False))
    with pytest.raises(RuntimeError, match="same dtype"):
        layer.bfloat16()(torch.randn(4, 32).bfloat16())
