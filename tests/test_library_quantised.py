"""The published quantised kernels: a fault planted in each is caught. And bitsandbytes' own, without the suite."""

import copy
import pkgutil

import pytest
import torch

from .support import ROOT, alone, checks_of, text_of

pytest.importorskip("torchao")
bitsandbytes = pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.usefixtures("seeded")


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "reports/matrices/quantised")
    return pkgutil.resolve_name


@pytest.mark.parametrize("name", ["int8_weights", "int4_weights", "float8_weights", "nf4_weights", "fp4_weights"])
def test_a_layer_passes_until_one_scale_is_too_large(load, name):
    file = load(name)
    assert (verdict := alone(file.kernel, file.reference, file.example)).ok, verdict
    unquantised = text_of(alone(file.kernel, load("_layers:plain")(), file.example))
    assert "give the reference the dequantised ones" in unquantised
    weight = (spoilt := copy.deepcopy(file.kernel)).weight
    (weight.quant_state.state2.absmax if hasattr(weight, "quant_state") else weight.scale).view(-1)[0] *= 1.2
    assert "forward" in checks_of(alone(spoilt, file.reference, file.example))


def cut_to_four_digits(x):
    return (x.contiguous().view(torch.int32) & -(2**20)).view(torch.float32)


@pytest.mark.parametrize("name", ["to_mxfp4", "to_nvfp4", "to_nf4", "to_int8_rows", "from_nf4"])
def test_a_function_passes_until_its_floats_are_cut_short(load, name):
    file = load(name)
    assert (verdict := alone(file.kernel, file.reference, file.example, skip=["strided"])).ok, verdict
    spoilt = alone(lambda *args: file.kernel(*args[:-1], cut_to_four_digits(args[-1])), file.reference, file.example)
    assert "forward" in checks_of(spoilt)


@pytest.mark.parametrize(("name", "format"), [("mx", "mx"), ("float8", "fp8")])
def test_a_kernel_of_quantize_passes_until_it_goes_through_e5m2(load, name, format):
    kernel, args = load(f"ao_quantize:{name}"), (torch.randn(16, 128), format)
    reference = load("conformance.cases.kernels.eager:quantize")

    def spoilt(input, format):
        codes, scales = kernel(input, format)
        return codes.float().to(torch.float8_e5m2).float().to(codes.dtype), scales

    assert (verdict := alone(kernel, reference, args)).ok, verdict
    assert "forward" in checks_of(alone(spoilt, reference, args))


def test_bitsandbytes_own_operator_may_be_in_the_reference(load):
    layer, functional = load("nf4_weights:kernel"), bitsandbytes.functional

    def reference(x):
        return x @ functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state).to(x.dtype).T

    def kernel(x):
        return bitsandbytes.matmul_4bit(x, layer.weight.data.t(), layer.weight.quant_state)

    assert (verdict := alone(kernel, reference, (torch.randn(16, 256).bfloat16(),))).ok, verdict
    assert "forward" in checks_of(alone(lambda x: 1.03 * kernel(x), reference, (torch.randn(16, 256).bfloat16(),)))


def test_dequantize_4bit_ignores_the_strides_of_its_codes():
    codes, state = bitsandbytes.functional.quantize_4bit(torch.randn(16, 64), quant_type="nf4")
    sliced = torch.cat([codes, torch.zeros_like(codes)], 1)[:, :1]
    assert sliced.equal(codes)
    assert not torch.equal(*(bitsandbytes.functional.dequantize_4bit(each, state) for each in (codes, sliced)))
