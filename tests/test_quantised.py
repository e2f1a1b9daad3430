"""Packed bits, quantisers, references that call specialised operators, and a dtype for each argument."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from conformance import verify

from .support import alone, checks_of, text_of

pytestmark = pytest.mark.usefixtures("seeded")
E4M3, E5M2, E8M0, FP4 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
briefly = functools.partial(verify, effort=0.05)


def tells_apart(sound, faulty, reference, args, judge=briefly, **options):
    verdict = judge(sound, reference, args, **options)
    assert verdict.ok, verdict
    assert checks_of(wrong := judge(faulty, reference, args, **options)) & {"forward", "backward"}, wrong
    return verdict


@pytest.mark.parametrize(
    ("dtype", "other"), [(E4M3, E5M2), (torch.float8_e4m3fnuz, E4M3), (torch.float8_e5m2fnuz, E5M2), (E8M0, E4M3)]
)
def test_bytes_are_read_as_float8(dtype, other):
    def reading(dtype):
        return lambda x, cache: (x.float() * cache.view(dtype).float()).to(x.dtype)

    def example(rows=16, width=64):
        return torch.randn(rows, width).bfloat16(), torch.rand(rows, width).add(0.1).to(dtype).view(torch.uint8)

    tells_apart(reading(dtype), reading(other), reading(dtype), example)


@pytest.mark.parametrize("held_as", [torch.uint8, E4M3])
def test_a_write_through_a_view_of_bits_reaches_the_cache(held_as):
    def write(key, cache, slots, through=E4M3):
        codes, viewed = key.to(through).to(E4M3), E4M3 if held_as == torch.uint8 else torch.uint8
        cache.view(viewed)[slots] = codes.view(viewed)

    args = torch.randn(4, 64).bfloat16(), torch.randn(32, 64).to(E4M3).view(held_as), torch.tensor([5, 0, 9, 31])
    tells_apart(lambda *a: write(*a), functools.partial(write, through=E5M2), write, args)


def unpacked(packed, low_first=True):
    bits = packed.view(torch.uint8).long()
    codes = torch.stack([bits & 15, bits >> 4][:: 1 if low_first else -1], -1).flatten(-2)
    return E2M1[codes & 7] * (1 - 2 * (codes >> 3))


def to_mxfp4(x, keeps_the_sign_of_zero=True, exponent_of_largest=2):
    blocks = x.float().unflatten(-1, (-1, 32))
    exponent = (blocks.abs().amax(-1, keepdim=True).log2().floor() - exponent_of_largest).clamp(-127, 127)
    codes = torch.bucketize((blocks / 2**exponent).abs().contiguous(), (E2M1[1:] + E2M1[:-1]) / 2)
    codes = (codes + 8 * ((blocks < 0) & (keeps_the_sign_of_zero | (codes > 0)))).flatten(-2).to(torch.uint8)
    scale = (exponent + 127).to(torch.uint8).view(E8M0).squeeze(-1)
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous().view(FP4), scale


@pytest.mark.skipif(torch.__version__ < "2.10", reason="this torch cannot copy float4")
def test_float4_and_e8m0_are_arguments():
    def product(x, weight, scale, low_first=True):
        return (x.float() @ (unpacked(weight, low_first) * scale.float().repeat_interleave(32, -1)).T).to(x.dtype)

    def example(rows=8, blocks=2, columns=16):
        return torch.randn(rows, 32 * blocks).bfloat16(), *to_mxfp4(torch.randn(columns, 32 * blocks))

    tells_apart(lambda *a: product(*a), lambda *a: product(*a, False), product, example)
    tells_apart(lambda *a: product(*a), lambda *a: product(*a, False), product, example())


def test_float4_and_e8m0_are_results_and_zero_has_either_sign():
    kernels = (lambda x: to_mxfp4(x, keeps_the_sign_of_zero=False)), (lambda x: to_mxfp4(x, exponent_of_largest=1))
    tells_apart(*kernels, lambda x: to_mxfp4(x), (torch.randn(16, 64).bfloat16(),))


def test_the_floats_that_a_function_quantises_are_varied():
    def example(rows=8, width=64):
        weight = torch.randn(16, width)
        scale = weight.abs().amax(-1).clamp(min=1e-6) / 127
        return torch.randn(rows, width), (weight / scale[:, None]).round().to(torch.int8), scale

    def product(x, codes, scale):
        return x @ codes.float().T * scale

    def skips_sparse_rows(x, codes, scale):
        return product(x, codes * ((codes.abs() > 8).float().mean(-1, keepdim=True) > 0.1), scale)

    verdict = verify(skips_sparse_rows, product, example, choices={"width": [64]})
    assert "what args quantises" in " ".join(verdict.failures[0].when), verdict


def per_row(x, dtype=E4M3, scaled=lambda scale: scale, encoded=lambda values: values, least=1e-12, widened=True):
    largest, wide = 127 if dtype == torch.int8 else torch.finfo(dtype).max, x.float() if widened else x
    scale = scaled((wide.abs().amax(-1, keepdim=True) / largest).clamp(min=least))
    values = encoded((wide / scale.clamp(min=1e-12)).clamp(-largest, largest))
    return (values.round() if dtype == torch.int8 else values).to(dtype), scale


def away_from_zero(values):
    return values * (1 + 2e-7)


QUANTISERS = {
    "ties away from zero": (True, {"encoded": away_from_zero}),
    "a scale of 1 for zeros": (True, {"scaled": lambda scale: scale.masked_fill(scale <= 1e-12, 1)}),
    "a scale in bf16": (False, {"scaled": lambda scale: scale.bfloat16().float()}),
    "a detour through e5m2": (False, {"encoded": lambda values: values.to(E5M2).float().clamp(-127, 127)}),
    "a zero scale": (False, {"least": 0}),
    "truncation": (False, {"encoded": lambda values: values * 0.98}),
}


@pytest.mark.parametrize("dtype", [E4M3, torch.int8])
@pytest.mark.parametrize("kind", QUANTISERS)
def test_a_quantiser_is_judged_by_what_it_decodes_to(kind, dtype):
    is_sound, change = QUANTISERS[kind]
    if dtype == E4M3 and "e5m2" in kind:
        change = {"encoded": lambda values: values.to(E5M2).float()}
    skip = ["minute"] * ("of 1" in kind)  # where it would lose the values that are below the least scale
    args = (torch.randn(16, 128).bfloat16(),)
    verdict = briefly(lambda x: per_row(x, dtype, **change), lambda x: per_row(x, dtype), args, skip=skip)
    assert (verdict.ok, "forward" in checks_of(verdict)) == (is_sound, not is_sound), verdict


def test_a_detour_shows_beside_a_reference_that_divides_in_bf16():
    detour = functools.partial(per_row, widened=False, encoded=lambda values: values.to(E5M2).float())
    in_fp32 = lambda x: per_row(x, scaled=lambda scale: scale.bfloat16())  # noqa: E731
    tells_apart(in_fp32, detour, lambda x: per_row(x, widened=False), (torch.randn(16, 128).bfloat16(),), alone)


def test_a_value_may_be_stored_before_it_is_quantised():
    def reference(x, residual):
        return per_row(x.float() + residual.float())

    args = tuple(torch.randn(2, 16, 128).bfloat16())
    assert (verdict := briefly(lambda x, residual: per_row(x + residual), reference, args)).ok, verdict


@pytest.mark.parametrize("dtype", [E5M2, torch.int8])
def test_a_missing_saturation_fails(dtype):
    def static(x, scale, largest=127 if dtype == torch.int8 else 57344):
        values = (x.float() / scale).clamp(-largest, largest)
        return (values.round() if dtype == torch.int8 else values).to(dtype)

    args = torch.randn(16, 64).bfloat16(), torch.tensor(0.05)
    tells_apart(lambda x, scale: static(x, scale), lambda x, scale: static(x, scale, 1e30), lambda *a: static(*a), args)


def test_codes_that_are_shifted_before_their_cast_are_exact():
    def nibbles(x, rounded=torch.round):
        return (rounded(x.float() * 3).clamp(-8, 7) + 8).to(torch.uint8)

    tells_apart(lambda x: nibbles(x), lambda x: nibbles(x, torch.floor), nibbles, (torch.randn(16, 64),), alone)


def test_a_product_may_quantise_its_operands_at_other_scales():
    def linear(x, weight, scale=1):
        return ((x.float() * scale).clamp(-448, 448).to(E4M3).float() / scale @ weight.float().T).to(x.dtype)

    args = torch.randn(32, 64).bfloat16(), torch.randn(48, 64).bfloat16()
    tells_apart(lambda *a: linear(*a, 1.3), lambda *a: linear(*a) * 1.08, linear, args, alone)


def _scaled_operands():
    return torch.randn(16, 64).to(E4M3), torch.randn(32, 64).to(E4M3), torch.rand(16, 1) + 1, torch.rand(1, 32) + 1


def _scaled_product(a, b, scale_a, scale_b):
    return (a.float() @ b.float().T * scale_a * scale_b).bfloat16()


def _functional_scaled_mm(a, b, scale_a, scale_b):
    return F.scaled_mm(a, b.T, scale_a, F.ScalingType.RowWise, scale_b, F.ScalingType.RowWise)


def _int4_operands():
    return (
        torch.randn(8, 64).bfloat16(),
        torch.randint(16, (32, 64), dtype=torch.int32),
        torch.rand(2, 32, 2).bfloat16(),
    )


def _int4_product(x, codes, scales_and_zeros):
    scales, zeros = scales_and_zeros.float().repeat_interleave(32, 0).unbind(-1)
    return (x.float() @ ((codes.T - 8) * scales + zeros)).to(x.dtype)


def _int4pack_mm(x, codes, scales_and_zeros):
    packed = torch._convert_weight_to_int4pack_for_cpu(codes.contiguous(), 1)
    return torch._weight_int4pack_mm_for_cpu(x.contiguous(), packed, 32, scales_and_zeros.contiguous())


def _by_group(a, b, offsets):
    return torch.cat([rows @ matrix for rows, matrix in zip(a.tensor_split(offsets[:-1].tolist()), b, strict=True)])


def _int8(*shape):
    return torch.randint(-127, 128, shape, dtype=torch.int8)


# Each with a kernel for the same, and its arguments.
SPECIALISED = {
    "_scaled_mm": (
        lambda a, b, *scales: torch._scaled_mm(a, b.T, *scales, out_dtype=torch.bfloat16),
        _scaled_product,
        _scaled_operands,
    ),
    "scaled_mm": (_functional_scaled_mm, _scaled_product, _scaled_operands),
    "_grouped_mm": (
        torch._grouped_mm,
        _by_group,
        lambda: (
            torch.randn(24, 32).bfloat16().requires_grad_(),
            torch.randn(3, 32, 16).bfloat16().requires_grad_(),
            torch.tensor([8, 16, 24], dtype=torch.int32),
        ),
    ),
    "_int_mm": (torch._int_mm, lambda a, b: a.int() @ b.int(), lambda: (_int8(24, 64), _int8(64, 32))),
    "_weight_int8pack_mm": (
        torch._weight_int8pack_mm,
        lambda x, codes, scales: (x.float() @ codes.float().T * scales).to(x.dtype),
        lambda: (torch.randn(8, 64).bfloat16(), _int8(32, 64), torch.rand(32).bfloat16()),
    ),
    "_weight_int4pack_mm_for_cpu": (_int4pack_mm, _int4_product, _int4_operands),
}


@pytest.mark.parametrize("name", SPECIALISED)
def test_a_reference_may_call_a_specialised_product(name):
    if name == "scaled_mm" and not hasattr(F, name):
        pytest.skip("this torch has no scaled_mm")
    reference, kernel, example = SPECIALISED[name]
    verdict = tells_apart(kernel, lambda *args: kernel(*args) + kernel(*args) // 8, reference, example())
    assert ("ran as it is" in text_of(verdict)) == ("int4" in name)


def test_flex_attention_is_a_reference():
    mask = create_block_mask(lambda b, h, query, key: query >= key, None, None, 16, 16, device="cpu")

    def reference(q, k, v, mask):
        return flex_attention(q, k, v, lambda score, b, h, query, key: score + (key - query) / 4, mask)

    def kernel(q, k, v, mask, slope=0.25):
        distance = torch.arange(16) - torch.arange(16)[:, None]
        bias = (slope * distance).masked_fill(distance > 0, -torch.inf)
        return ((q.float() @ k.float().mT * q.shape[-1] ** -0.5 + bias).softmax(-1) @ v.float()).to(q.dtype)

    args = (*(torch.randn(1, 2, 16, 32).bfloat16().requires_grad_() for _ in range(3)), mask)
    tells_apart(lambda *a: kernel(*a), lambda *a: kernel(*a, 0.2), reference, args)


@torch.library.custom_op("conformance_tests::dequantise", mutates_args=())
def dequantise(codes: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """As a library's own, it takes its scale for fp32 without looking."""
    misread = scale.contiguous().view(torch.float32).flatten()[: scale.numel()].view(scale.shape)
    return (codes * misread).bfloat16()


def test_a_custom_operator_that_misreads_fp64_runs_as_it_is():
    def kernel(x, codes, scale):
        return (x.float() @ (codes * scale).T).to(x.dtype)

    args = torch.randn(16, 64).bfloat16(), _int8(32, 64), torch.rand(32, 1) / 100
    reference = lambda x, codes, scale: (x.float() @ dequantise(codes, scale).float().T).to(x.dtype)  # noqa: E731
    verdict = tells_apart(kernel, lambda x, codes, scale: kernel(x, codes, scale.flip(0)), reference, args)
    assert "conformance_tests.dequantise does not run in fp64, so it ran as it is" in text_of(verdict)
    assert "NaN" not in text_of(verdict)


def step(q, state):
    assert state.dtype == torch.float32
    return (q.float() @ state).to(q.dtype)


@pytest.mark.parametrize("dtype", [{"q": "bf16", "state": "fp32"}, {0: torch.bfloat16}])
def test_each_argument_may_have_its_own_dtype(dtype):
    args = torch.randn(16, 32, requires_grad=True), torch.randn(32, 32, requires_grad=True)
    verdict = briefly(step, lambda q, state: (q.float() @ state.float()).to(q.dtype), args, dtype=dtype)
    assert text_of(verdict).startswith("PASS step · bf16+fp32"), verdict


@pytest.mark.parametrize(
    ("dtype", "message"),
    [({"stat": "fp32"}, "did you mean 'state'"), ({"q": "bf17"}, "unknown dtype"), ({"q": "bf16+fp32"}, "one of fp32")],
)
def test_a_wrong_dtype_for_an_argument_is_named(dtype, message):
    with pytest.raises(ValueError, match=message):
        verify(step, step, (torch.randn(4, 8), torch.randn(8, 8)), dtype=dtype)


def test_a_file_holds_an_arguments_dtype_in_every_cell(lab, project):
    source = """
    import torch
    from tests.test_quantised import step

    dtype = {"state": "fp32"}
    reference = lambda q, state: (q.float() @ state.float()).to(q.dtype)
    example = lambda: (torch.randn(16, 32), torch.randn(32, 32))
    """
    path = project.write("stepping.py", source)
    assert lab.cell(str(path), f"{path}:step", dtype="bf16", effort=0.01).status == "pass"


def test_a_layer_may_round_scales_that_are_all_alike():
    class Int8Linear(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("codes", torch.randint(-127, 128, (64, 256), dtype=torch.int8))

        def forward(self, x):
            return (x @ self.codes.to(x.dtype).T) * scale.to(x.dtype)

    torch.manual_seed(0)
    scale, layer = torch.full((64,), 1.0035 / 128), Int8Linear()
    reference = torch.nn.Linear(256, 64, bias=False).requires_grad_(False)
    reference.weight.copy_(layer.codes * scale[:, None])
    assert (verdict := verify(layer, reference, (torch.randn(64, 256),), dtype="bf16", stress=False)).ok, verdict
