"""How ordinary a fault's trigger is, from what size it starts, and which workaround cures it alone."""

import pytest
import torch
from torch import nn

from conformance import Op, Profile, verify
from conformance.checking.remedies import compile_remedy
from conformance.report.diagnosis import diagnose

from .support import op_named

PROFILES = ["typical", "usual_rows", "tall", "large"]
FEW = {"skip_profiles": [each.name for each in op_named("layer_norm").profiles if each.name not in PROFILES]}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("op", "profiles"),
    [
        ("layer_norm", {"batched": "everyday", "tall": "at_scale", "offset": "extreme", "cancel_rows": "extreme"}),
        ("attention", {"boolean": "everyday", "long": "at_scale", "rows_at_1e9": "extreme"}),
        ("adamw", {"small_updates": "everyday", "tiny": "extreme"}),
    ],
)
def test_the_severity_of_profiles(op, profiles):
    op = op_named(op)
    assert {each.name: op.severity_of(each) for each in op.profiles if each.name in profiles} == profiles


@pytest.mark.quick
@pytest.mark.parametrize(("severities", "said"), [({"b": "extreme"}, "profile 'b'"), ({"a": "extrem"}, "'extreme'")])
def test_a_wrong_severity_is_named(severities, said):
    with pytest.raises(ValueError, match=said):
        Op(inputs=dict, reference=dict, call_function=dict, profiles=[Profile("a")], severities=severities)


@pytest.mark.parametrize(
    ("condition", "severity", "words"),
    [
        ("True", "everyday", "every day, up to 10% off"),
        ("len(x) >= 300", "at_scale", "at scale, from about 320 rows, up to 10% off"),
        ("x.isfinite().all() and x.abs().max() > 200", "extreme", "only at extremes, up to 10% off"),
    ],
)
def test_a_cell_has_the_severity_of_its_most_ordinary_failure(lab, project, condition, severity, words):
    result = lab.cell("layer_norm", project.norm(f"if {condition}: y = y * 1.1"), FEW, out=project.folder)
    assert (result.severity, words in diagnose(result, None)) == (severity, True), diagnose(result, None)


def test_an_assertion_gives_the_size_where_its_fault_starts():
    def kernel(x):
        return x.tanh() * (1.1 if len(x) > 2000 else 1)

    verdict = verify(kernel, torch.tanh, (torch.randn(16, 8),), skip=["other_batches"])
    assert (verdict.severity, {each.severity for each in verdict.failures}) == ("at_scale", {"at_scale"})
    start = int(str(verdict).partition("from about ")[2].split()[0].replace(",", ""))
    assert 2000 <= start <= 3100  # it is given in two digits


def test_a_fault_starts_no_later_than_the_input_that_it_was_shrunk_to():
    def kernel(x):
        return x.tanh() * (1.1 if x.numel() > 2**19 and len(x) > 2**14 else 1)

    verdict = verify(kernel, torch.tanh, (torch.randn(16, 64),), skip=["other_batches"])
    start = int(str(verdict).partition("from about ")[2].split()[0].replace(",", ""))
    assert 2**14 < start <= len(verdict.failures[0].args[0]) < 2**16


def test_a_workaround_is_credited_for_the_one_fault_that_it_cures(lab, project):
    body = """
        if x.dtype == torch.bfloat16 and len(x) == 37 and x.abs().max() < 100: raise ValueError("not in bf16")
        if x.isfinite().all() and x.abs().max() > 200: y = y * 1.5
    """
    result = lab.cell(
        "layer_norm", project.norm(body), FEW | {"skip_checks": ["other_batches"]}, dtype="bf16", out=project.folder
    )
    cures = {failures[0][0]: failures[0][1].workaround for failures in result.faults().values()}
    assert (result.workaround, cures["forward"]) == (None, None)
    assert cures["runs"].name == "fp32"


def test_a_functions_workaround_also_takes_its_module(lab):
    (result,) = lab.stock("layer_norm", dtype="bf16", autocast="off", out=lab.launcher.scratch)
    norm = nn.LayerNorm(8).bfloat16()
    compile_remedy(result.workaround.code)(norm, torch.randn(4096, 8).bfloat16()).sum().backward()
    assert norm.bias.grad.tolist() == [4096] * 8
