"""Narrow products and float8 tensors: each format against its specification and others' casts, and the verdicts."""

import pytest
import torch
import torch.nn.functional as F

from conformance import verify
from conformance.oracle import products
from conformance.spec.formats import E2M1, E4M3, FLOAT8

from .support import alone, checks_of, text_of
from .zoo import linear_narrow

pytestmark = pytest.mark.usefixtures("seeded")


def spread_out(*shape):
    return torch.randn(shape) * torch.randint(-6, 7, (*shape[:-1], 1)).float().exp2()


@pytest.mark.parametrize("each", FLOAT8, ids=lambda each: each.name)
def test_float8_rounds_as_torch_casts_it(each):
    numbers = torch.arange(256, dtype=torch.uint8).view(each.dtype).float()
    numbers = numbers[numbers.isfinite()].sort().values
    ties = (numbers[1:] + numbers[:-1]) / 2
    values = torch.cat([numbers, ties, ties * 1.001, ties * 0.999])
    assert each.nearest(values).equal(values.to(each.dtype).float())
    assert each.nearest(torch.tensor([1e9, -1e9])).tolist() == [each.largest, -each.largest]


def test_e2m1_has_the_numbers_of_its_specification_and_ties_go_to_even():
    assert E2M1.nearest(torch.linspace(0, 9, 999)).unique().tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    assert E2M1.nearest(torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])).tolist() == [0, 1, 1, 2, 2, 4, 4]


def test_tf32_has_the_digits_of_fp16_and_the_range_of_fp32():
    values = 1 + torch.rand(999)
    for scale in (2.0**-100, 1, 2.0**100):
        assert products.tf32(scale * values).equal(scale * values.half().float())


def test_fp8_scales_the_largest_value_to_448():
    values = spread_out(8, 64)
    scale = values.abs().max() / 448
    assert products.fp8(values).equal((values / scale).to(E4M3.dtype).float() * scale)


def test_an_mx_block_is_32_long_and_its_largest_values_saturate():
    values = torch.tensor([[500.0, *[2.0**-11] * 32]])
    assert products.mx(values).tolist() == [[448, *[0] * 31, 2.0**-11]]


def test_an_nvfp4_block_is_16_long_and_has_a_scale_in_e4m3():
    values = torch.tensor([[6 * 448.0, *[1] * 15, 6.3, 3.3]])
    assert products.nvfp4(values).tolist() == [[6 * 448, *[0] * 15, 6, 3]]


def test_the_block_formats_round_as_torchao_does():
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    values = spread_out(64, 128)
    assert products.mx(values).equal(mx.MXTensor.to_mx(values, E4M3.dtype, 32).dequantize(torch.float32))
    assert products.mx(values, E2M1).equal(
        mx.MXTensor.to_mx(values, torch.float4_e2m1fn_x2, 32).dequantize(torch.float32)
    )
    theirs = nv.NVFP4Tensor.to_nvfp4(values, per_tensor_scale=nv.per_tensor_amax_to_scale(values.abs().max()))
    torch.testing.assert_close(products.nvfp4(values), theirs.dequantize(torch.float32), rtol=1e-6, atol=0)


def linear_example():
    return torch.randn(32, 64, requires_grad=True), torch.randn(48, 64, requires_grad=True)


@pytest.mark.parametrize(
    ("kernel", "own", "finer"),
    [("Tf32", "tf32", None), ("Fp8PerTensor", "fp8", "tf32"), ("Mxfp8", "mxfp8", "tf32"), ("Nvfp4", "nvfp4", "tf32")],
)
def test_a_kernel_passes_under_its_own_format_and_not_under_a_finer_one(kernel, own, finer):
    kernel = getattr(linear_narrow, kernel)
    assert (verdict := alone(kernel, F.linear, linear_example(), products=own)).ok, verdict
    assert {"forward", "backward"} <= checks_of(alone(kernel, F.linear, linear_example(), products=finer))


def rounding_to(rounding, gain=1, gradient_gain=1):
    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return rounding(x) @ rounding(weight).T * gain

        @staticmethod
        def backward(ctx, upstream):
            (x, weight), upstream = ctx.saved_tensors, upstream * gradient_gain
            return rounding(upstream) @ rounding(weight.T).T, rounding(upstream.T) @ rounding(x.T).T

    return Linear.apply


@pytest.mark.parametrize(
    ("name", "rounding", "gain"),
    [
        ("fp8", products.fp8, 1.04),
        ("mxfp8", products.mx, 1.05),
        ("nvfp4", products.nvfp4, 1.1),
        ("mxfp4", lambda values: products.mx(values, E2M1), 1.1),
    ],
)
def test_a_gain_shows_through_the_formats_noise(name, rounding, gain):
    args = torch.randn(64, 256, requires_grad=True), torch.randn(128, 256, requires_grad=True)
    assert (verdict := alone(rounding_to(rounding), F.linear, args, products=name)).ok, verdict
    assert "forward" in checks_of(alone(rounding_to(rounding, gain), F.linear, args, products=name))
    assert "backward" in checks_of(alone(rounding_to(rounding, 1, 2 * gain - 1), F.linear, args, products=name))


def test_a_product_under_no_grad_is_a_forward_one():
    args, without_gradients = (torch.randn(32, 64), torch.randn(48, 64)), torch.no_grad()(F.linear)
    verdicts = (alone(linear_narrow.Fp8PerTensor, each, args, products="fp8") for each in (F.linear, without_gradients))
    assert len({text_of(each).partition("floors")[0] for each in verdicts}) == 1


def test_the_diagnosis_names_tf32_only_if_that_explains_the_failure():
    assert "set products to tf32" in str(alone(linear_narrow.Tf32, F.linear, linear_example()))
    slightly_wrong = alone(lambda x, w: 1.01 * F.linear(x, w), F.linear, linear_example())
    assert (slightly_wrong.ok, "TF32" in str(slightly_wrong)) == (False, False)


def test_the_command_takes_products_and_names_tf32(project):
    project.write("kernels.py", "from tests.zoo.linear_narrow import Tf32")
    check = ["check", "linear", "kernels.py:Tf32", "--dtype=fp32", "--autocast=off", "--device=cpu", "--quick"]
    assert "set products to tf32" in " ".join(project.run(*check).stdout.split())
    assert project.run(*check, "--products=TF32").returncode == 0


def test_float8_as_a_dtype_points_to_products():
    with pytest.raises(ValueError, match="set products to one of tf32, fp8, mxfp8, mxfp4, nvfp4"):
        verify(F.linear, F.linear, linear_example(), dtype="float8_e4m3fn")


def scaled_product(a, b, scale_a, scale_b):
    return ((a.float() * scale_a) @ (b.float() * scale_b).T).bfloat16()


def test_float8_operands_are_judged_as_they_are():
    def scaled_mm(a, b, scale_a, scale_b):
        return torch._scaled_mm(a.contiguous(), b.contiguous().T, scale_a, scale_b, out_dtype=torch.bfloat16)

    example = (*(each.detach().to(E4M3.dtype) for each in linear_example()), torch.tensor(0.3), torch.tensor(1.7))
    assert (verdict := verify(scaled_mm, scaled_product, example)).ok, verdict
    misread = alone(lambda a, *rest: scaled_product(a.view(torch.float8_e5m2), *rest), scaled_product, example)
    assert "forward" in checks_of(misread)


def quantised(x, largest=448):
    scale = (x.float().abs().amax(-1, keepdim=True) / 448).clamp(min=1e-12)
    return (x.float() / scale).clamp(-largest, largest).to(E4M3.dtype), scale


def test_float8_results_are_judged():
    def by_the_inverse(x):
        scale = quantised(x)[1]
        return (x.float() * scale.reciprocal()).clamp(-448, 448).to(E4M3.dtype), scale

    example = (torch.randn(16, 128).bfloat16(),)
    assert (verdict := verify(by_the_inverse, quantised, example)).ok, verdict
    assert "forward" in checks_of(alone(lambda x: quantised(x, largest=240), quantised, example))
