"""From what a kernel does to the status that it gets."""

import pytest
import torch

from conformance.cases import gru
from conformance.errors import UsageError
from conformance.matrix.load import load_matrix

from .support import ROOT, failed_checks, messages

REFUSES_MIXED = """
    if weight is not None and weight.dtype != x.dtype:
        raise TypeError("dtypes differ")
"""
RAISES_IN_BACKWARD = """
    def refuse(gradient):
        raise RuntimeError("no backward")
    y.register_hook(refuse)
"""


@pytest.mark.parametrize(
    ("body", "dtype", "autocast", "status"),
    [
        (REFUSES_MIXED, "bf16+fp32", "off", "unsupported"),
        (REFUSES_MIXED, "bf16+fp32", "bf16", "fail"),
        (REFUSES_MIXED, "bf16", "off", "pass"),
        ("assert x.dtype == torch.float32", "bf16", "off", "fail"),
        (REFUSES_MIXED.replace("TypeError", "Misspelt"), "bf16+fp32", "off", "fail"),
        ("assert weight is None or weight.dtype == x.dtype", "bf16+fp32", "off", "unsupported"),
        ("weight is None or x.flatten()[:1] @ weight.flatten()[:1]", "bf16+fp32", "off", "unsupported"),
        ("weight is None or x.view(10007, -1)", "bf16+fp32", "off", "fail"),
        (RAISES_IN_BACKWARD, "bf16+fp32", "off", "fail"),
    ],
)
def test_what_a_kernel_may_refuse(lab, project, body, dtype, autocast, status):
    assert lab.cell("layer_norm", project.norm(body), dtype=dtype, autocast=autocast).status == status


def test_a_built_in_kernel_may_refuse_a_half_dtype(lab, project):
    op = project.write(
        "doubled.py",
        """
        import torch
        from conformance import Op, Profile

        def stock(x):
            assert x.dtype == torch.float32
            return 2 * x

        OP = Op(stock="doubled:stock", inputs=lambda p: {"x": torch.randn(40)}, reference=lambda p, store, x: x + x,
                call_function=lambda kernel, p, x: kernel(x), profiles=[Profile("typical")])
        """,
    )
    matrix = load_matrix(project.write("m.yaml", f"ops: [{op.name}]"))
    results = lab.run(matrix, dtype="fp32,bf16", autocast="off,bf16", world_size=1)
    assert [result.status for result in results] == ["pass", "pass", "unsupported", "fail"]


@pytest.mark.parametrize(
    ("body", "check", "expected"),
    [
        ("return None", "runs", "it returned NoneType for output"),
        ("return y, y", "runs", "it returned tuple for output"),
        ("return y[:1]", "forward", "has shape [1, 96], expected [37, 96]"),
        ("return y.long()", "forward", "holds torch.int64"),
        ("return y.detach()", "backward", "input.grad is None"),
        ("return y.double()", "dtype", "output is fp64, expected fp32"),
        ("return y * float('nan')", "forward", "not finite"),
    ],
)
def test_malformed_results_fail_with_the_cause(lab, project, body, check, expected):
    result = lab.cell("layer_norm", project.norm(body))
    assert check in failed_checks(result)
    assert expected in messages(result)


def test_one_failing_check_does_not_hide_another(lab, project):
    result = lab.cell(
        "layer_norm", project.norm("y = y.float() + 1\n" + RAISES_IN_BACKWARD.replace("\n    ", "\n")), dtype="bf16"
    )
    assert failed_checks(result) == {"runs", "dtype", "forward"}


def test_what_supports_rules_out_is_never_called(lab, project):
    target = project.norm(
        "assert x.dtype == torch.bfloat16 and shape[-1] in (64, 128) and bias is not None and len(x) != 8192"
    )
    supports = {
        "dtypes": "bf16",
        "sizes": {"width": [64, 128], "rows": [37, 8192]},
        "options": {"bias": [True], "elementwise_affine": True},
        "skip_profiles": ["tall", "many_rows"],
        "skip_checks": ["grad_dtype"],
    }
    ruled_out, partial = lab.cells("layer_norm", target, supports, dtype="fp32,bf16", autocast="off", world_size=1)
    assert (ruled_out.status, partial.status) == ("unsupported", "pass")
    assert {"profile tall", "check grad_dtype", "bias=False (ran with True)", "width=8 (ran with 64)"} <= {
        each.message for each in partial.skips
    }
    assert "grad_dtype" not in partial.checks


def test_env_is_set_before_torch_loads_and_an_absent_package_is_not_run(lab, project):
    project.norm("assert torch.backends.cpu.get_cpu_capability() in ('DEFAULT', 'NO AVX')")
    matrix = project.write(
        "m.yaml",
        """
        kernels:
          - {name: plain, op: layer_norm, target: "kernels.py:norm", env: {ATEN_CPU_CAPABILITY: default}}
          - {name: absent, op: layer_norm, target: "no_such_package:norm", requires: [no_such_package]}
        """,
    )
    plain, absent = lab.run(load_matrix(matrix), dtype="fp32", autocast="off", world_size=1)
    assert plain.status == "pass"
    assert (absent.status, absent.reason) == ("not_run", "no_such_package is not installed")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_an_absent_device_is_not_run(lab, project):
    result = lab.cell("layer_norm", project.norm(""), device="cuda")
    assert (result.status, result.reason, result.checks) == ("not_run", "no cuda device is available", {})


def test_a_reference_that_raises_is_not_charged_to_the_kernel(lab, project):
    op = project.write(
        "broken.py",
        """
        import torch
        from conformance import Op, Profile

        OP = Op(inputs=lambda p: {"x": torch.randn(4)}, reference=lambda p, store, x: 1 / 0,
                call_function=lambda kernel, p, x: kernel(x), profiles=[Profile("typical")])
        """,
    )
    result = lab.cell(str(op), "torch:relu")
    assert (result.status, result.failing) == ("error", False)
    assert "ZeroDivisionError" in result.reason


def test_a_typo_in_an_ops_call_is_not_charged_to_the_kernel(lab, project):
    example = (ROOT / "docs/examples/bias_gelu.py").read_text()
    op = project.write("misspelt.py", example.replace("kernel(input, bias)", "kernel(input, bais)"))
    assert lab.cell(str(op), "torch:add").status == "error"
    op = project.write("short.py", example.replace("lambda kernel, p,", "lambda kernel,"))
    with pytest.raises(UsageError, match=r"call_function in .* must take \(kernel, p, input, bias\)"):
        lab.cell(str(op), "torch:add")


def test_a_kernel_with_another_signature_is_shown_the_call(lab):
    result = lab.cell("layer_norm", "torch.nn.functional:relu")
    assert "kernel(input, shape(p), weight=weight" in result.checks["runs"].failures[0].detail


def test_a_wrapped_module_class_in_a_package_is_found(lab, project):
    project.write("pack/__init__.py", "")
    project.write("pack/inner.py", "from torch.nn import LayerNorm")
    path = project.write(
        "pack/random.py",
        """
        import torch
        from .inner import LayerNorm

        class Wrapped(torch.nn.Module):
            def __init__(self, *args, **kwargs):
                super().__init__()
                self.inner = LayerNorm(*args, **kwargs)

            def forward(self, x):
                return self.inner(x)
        """,
    )
    assert lab.cell("layer_norm", f"{path}:Wrapped").status == "pass"


def test_dtypes_are_recorded_beside_stock(lab, project):
    result = lab.cell("layer_norm", project.norm("y = y.float()"), dtype="bf16+fp32", autocast="bf16")
    dtypes = result.profiles["typical"].dtypes
    assert result.status == "pass"
    assert dtypes.inputs == dtypes.gradients == {"input": "bf16", "weight": "fp32", "bias": "fp32"}
    assert (dtypes.outputs, dtypes.stock_outputs) == ({"output": "fp32"}, {"output": "bf16"})


SCALE = """
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            return weight.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient{casts}
"""


@pytest.mark.parametrize(
    ("casts", "observed", "failed"),
    [(".bfloat16()", "bf16", {"grad_dtype"}), (".double()", "fp64", set()), (".bfloat16().float()", "fp32", set())],
)
def test_a_gradient_is_seen_before_autograd_casts_it(lab, project, casts, observed, failed):
    body = """
        if weight is not None:
            y = torch.nn.functional.layer_norm(x.float(), shape, Scale.apply(weight), bias, eps).to(x.dtype)
    """
    result = lab.cell("layer_norm", project.norm(body, SCALE.format(casts=casts)), dtype="bf16+fp32")
    assert result.profiles["typical"].dtypes.gradients["weight"] == observed
    assert failed_checks(result) == failed


def test_beside_a_nan_the_other_elements_are_still_measured(lab, project):
    result = lab.cell("layer_norm", project.norm("y = y * 2; y.view(-1)[0] = torch.nan"))
    not_finite = result.checks["forward"].measurements[0].not_finite
    assert (not_finite.elements, not_finite.rest > 1000) == (1, True)


def test_a_long_profile_that_the_supported_sizes_make_huge_is_listed(lab):
    others = [each.name for each in gru.OP.profiles if each.name not in ("typical", "longest_batch")]
    result = lab.cell("gru", "torch.nn:GRU", {"sizes": {"hidden": [128]}, "skip_profiles": others})
    assert list(result.profiles) == ["typical"]
    assert [skip.name for skip in result.skips if skip.reason] == ["longest_batch"]
