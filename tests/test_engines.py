"""FSDP2, the compression hooks and GradScaler, on real process groups."""

import pytest

from conformance.checking import checks
from conformance.spec.axes import ENGINES

from .support import ONLY_ONE, failed_checks, messages

BYPASSES_THE_REDUCTION = """
    if bias.requires_grad:
        y = torch.nn.functional.layer_norm(x.float(), shape, weight.float(), bias.detach().float(), eps).to(x.dtype)
        if y.requires_grad:
            y.register_hook(lambda g: setattr(bias, "grad", g.float().sum_to_size(shape).to(bias.dtype)))
"""
SWALLOWS_OVERFLOW = """
    if y.requires_grad:
        y.register_hook(lambda g: g.nan_to_num(0, 0, 0))
"""

WRONG_UNDER_FSDP = """
    if any("fsdp" in type(m).__name__.lower() for m in callers()):
        y = y * 1.1
"""


def test_the_engines_are_the_checks_of_that_name():
    assert tuple(checks.ENGINES) == ENGINES


@pytest.mark.parametrize(("dtype", "autocast", "world_size"), [("fp32", "fp16", 4), ("bf16", "off", 3)])
def test_a_sound_kernel_passes_under_each(lab, project, dtype, autocast, world_size):
    axes = {"dtype": dtype, "autocast": autocast, "world_size": world_size}
    result = lab.cell("layer_norm", project.norm(""), ONLY_ONE, engines=ENGINES, **axes)
    assert result.status == "pass", messages(result)
    assert set(ENGINES) - set(result.checks) == (set() if dtype == "fp32" else {"grad_scaler"})
    # The reduction really is in half precision, and the floor counts that.
    (error, *_) = result.checks["bf16_compress"].measurements
    assert (0.1 < error.whole < 2, error.relative > 1e-3) == (True, True)


@pytest.mark.parametrize("op", ["lstm_cell", "log_softmax"])
def test_a_module_and_an_op_without_parameters_are_sharded_too(lab, op):
    (result,) = lab.stock(op, dtype="fp32", autocast="off", world_size=2, engines=("fsdp2",))
    assert (result.status, bool(result.checks["fsdp2"].measurements)) == ("pass", True)


@pytest.mark.parametrize(
    ("fault", "engine"),
    [(BYPASSES_THE_REDUCTION, "fp16_compress"), (SWALLOWS_OVERFLOW, "grad_scaler"), (WRONG_UNDER_FSDP, "fsdp2")],
    ids=lambda each: each if each in ENGINES else "",
)
@pytest.mark.thorough
def test_a_fault_fails_its_engine_and_gets_a_repro(lab, project, fault, engine):
    preamble = "import inspect\ndef callers(): return [each.frame.f_locals.get('self') for each in inspect.stack(0)]"
    supports = ONLY_ONE | {"skip_checks": [*list(checks.GENERAL)[4:], *checks.ACROSS_CALLS]}
    target = project.norm(fault, preamble)
    result = lab.cell("layer_norm", target, supports, world_size=2, engines=(engine,), out=project.folder)
    assert failed_checks(result) == {engine}, messages(result)
    faulty = project.script(result.repro)
    assert (faulty.returncode, "expected" in faulty.stdout) == (1, True), faulty.stderr
    project.norm("")
    assert project.script(result.repro).returncode == 0


def test_a_modules_workaround_holds_under_fsdp2(lab, project):
    axes = {"dtype": "bf16", "autocast": "off", "world_size": 2}
    (result,) = lab.stock("batch_norm", engines=("fsdp2",), out=project.folder, **axes)
    assert result.workaround.name == "fp32"
