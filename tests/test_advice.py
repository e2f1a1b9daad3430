"""Workarounds that really pass, and repro scripts that really tell broken from fixed."""

import runpy
import sys

import pytest
import torch

from conformance.matrix.load import load_matrix
from conformance.report.diagnosis import diagnose
from conformance.repro.files import remove_old_repros, repro_path

from .support import ONLY_ONE, failed_checks, in_turn, op_named, profile_that_catches
from .zoo.registry import specimens

# One planted fault for each op, and one for each check, and those whose scripts have code of their own.
FAULTY = sorted(
    {*{each.op: each for each in specimens() if each.check in ("forward", "backward")}.values()}
    | {*{each.check: each for each in specimens() if each.check}.values()}
    | {each for each in specimens() if each.check in ("between_calls", "nan_and_inf")}
    | {each for each in specimens() if each.name in ("Truncates", "FlushesSmallResults", "WeightStridesIgnored")},
    key=lambda each: each.id,
)
SHARDED_PROFILES = {"SmoothsOverLocalSlice": "smoothed", "WrongCausalOffset": "causal"}


@pytest.fixture
def run_here(monkeypatch, capsys):
    """Run a one-process script without paying for another import of torch. Gives its exit status and output."""

    def run(path):
        monkeypatch.setattr(sys, "path", [*sys.path])
        try:
            runpy.run_path(str(path), run_name="__main__")
        except SystemExit as exit:
            return exit.code, capsys.readouterr().out
        except Exception as error:
            return 1, f"raised {error}"

    return run


@pytest.mark.parametrize("kernel", in_turn(FAULTY, 4), ids=lambda each: each.id)
def test_a_repro_fails_until_the_kernel_is_fixed(lab, project, run_here, kernel):
    first, *others = (each.name for each in op_named(kernel.op).profiles)
    wanted = profile_that_catches(kernel) if kernel.world_size == 1 else first
    wanted = SHARDED_PROFILES.get(kernel.name, wanted)
    supports = {"skip_profiles": [name for name in others if name != wanted]}
    result = lab.cell(kernel.op, kernel.target, supports, out=project.folder, **kernel.cell)
    script = project.folder / result.repro

    def run():
        if kernel.world_size == 1:
            return run_here(script)
        done = project.script(result.repro)
        return done.returncode, done.stdout + done.stderr

    status, output = run()
    assert status == 1
    raised = result.failure_to_show()[1].raised
    assert (raised.text.split()[0] in output) if raised else ("got" in output and "expected" in output), output
    faulty_is_class = isinstance(getattr(sys.modules[kernel.module], kernel.name), type)
    fixed = next(
        each
        for each in specimens()
        if (each.module, each.op, each.products) == (kernel.module, kernel.op, kernel.products) and not each.check
        if isinstance(getattr(sys.modules[each.module], each.name), type) == faulty_is_class
    )
    script.write_text(script.read_text().replace(f"import {kernel.name} as", f"import {fixed.name} as"))
    status, output = run()
    assert status == 0, output


@pytest.mark.parametrize(
    ("body", "status", "timeout"), [("os._exit(0)", "crash", 120), ("time.sleep(600)", "timeout", 8)]
)
@pytest.mark.thorough
def test_a_crash_or_a_hang_has_a_repro(lab, project, body, status, timeout):
    result = lab.cell("layer_norm", project.norm(body), out=project.folder, timeout=timeout)
    assert result.status == status
    assert project.script(result.repro, fresh=True).returncode != 0
    project.norm("")
    assert project.script(result.repro).returncode == 0


@pytest.mark.thorough
def test_a_search_for_a_workaround_that_runs_out_of_time_says_so(lab, project):
    kernel = project.norm("time.sleep(600 * (x.dtype == torch.float32)); y = y * 2")
    result = lab.cell("layer_norm", kernel, dtype="bf16", out=project.folder, timeout=15)
    assert (result.status, result.workaround) == ("fail", None)
    assert result.notes == ["the search for a workaround stopped at fp32, which ran out of time"]


def test_a_refused_profile_is_not_called_fine(lab, project):
    result = lab.cell("layer_norm", project.norm("raise TypeError('fp32 only')"), dtype="fp16+fp32")
    told = diagnose(result, None)
    assert ('on "no_affine"' in told, "fine on" in told) == (True, False)


def test_a_kernels_name_and_error_stay_text(lab, project):
    project.norm('raise ValueError(\'coding: nope\\r\\nopen("escaped", "w")\')')
    matrix = project.write("m.yaml", """kernels: [{name: '../a"b', op: layer_norm, target: "kernels.py:norm"}]""")
    (result,) = lab.run(load_matrix(matrix), dtype="fp32", autocast="off", world_size=1, out=project.folder)
    assert (project.folder / result.repro).parent == project.folder / "repro"
    assert "ValueError: coding: nope" in project.script(result.repro).stderr
    assert not (project.folder / "escaped").exists()


def test_old_repros_go_and_other_files_stay(lab, project):
    result = lab.cell("layer_norm", project.norm("y = y + 1"), out=project.folder)
    own = project.write("repro/mine.py", "")
    remove_old_repros(project.folder, keep={result.repro})
    assert (project.folder / result.repro).exists()
    remove_old_repros(project.folder, keep=set())
    assert list(own.parent.iterdir()) == [own]
    assert repro_path("a/b") != repro_path("a_b")


@pytest.mark.parametrize(
    ("body", "dtype", "autocast", "remedy"),
    [
        ("y = y * x.is_contiguous()", "fp32", "off", "contiguous"),
        ("y = y.float()", "bf16", "off", "cast_result"),
        ("assert weight is None or weight.dtype == x.dtype", "bf16+fp32", "bf16", "cast_parameters"),
        ("y = y + torch.backends.mkldnn.enabled", "fp32", "off", "backend_off"),
        ("y = y + (x.dtype != torch.float32)", "bf16", "bf16", "fp32"),
        ("y = y + 1", "bf16", "bf16", None),
    ],
)
def test_the_cheapest_remedy_that_passes_is_the_one_reported(lab, project, body, dtype, autocast, remedy):
    result = lab.cell("layer_norm", project.norm(body), dtype=dtype, autocast=autocast, out=project.folder)
    assert result.status == "fail"
    assert (result.workaround and result.workaround.name) == remedy


def test_a_workarounds_code_cures_stock_pytorch_as_shown(lab, project):
    (result,) = lab.stock("layer_norm", dtype="bf16+fp32", autocast="off", out=project.folder)
    if not result.failing:
        pytest.skip("this release of PyTorch does not have the fault")
    exec(result.workaround.code, namespace := {})
    bias = torch.zeros(8, requires_grad=True)
    x = torch.randn(8192, 8).bfloat16()
    namespace["safely"](torch.nn.functional.layer_norm, x, (8,), torch.ones(8), bias).sum().backward()
    assert bias.grad.tolist() == [8192] * 8


def test_a_repro_shows_a_fault_that_needs_an_earlier_call(lab, project, run_here):
    """As in cuDNN's attention, which keeps the strides of each shape's first upstream gradient."""
    preamble = """
        STRIDES = {}

        def as_first_seen(g):
            dense = g.mT.is_contiguous() or g.is_contiguous()
            return g.as_strided(g.shape, STRIDES.setdefault(g.shape, g.stride())) if dense else g
    """
    target = project.norm("if y.requires_grad:\n    y.register_hook(as_first_seen)", preamble)
    result = lab.cell("layer_norm", target, ONLY_ONE, out=project.folder)
    assert failed_checks(result) == {"strided"}
    assert project.script(result.repro).returncode == 1


def test_the_math_back_end_cures_stock_attention(lab, project):
    (cell,) = lab.stock("attention", dtype="fp32", autocast="off", out=project.folder)
    if not cell.failing:
        pytest.skip("this release of PyTorch does not have the fault")
    assert cell.workaround.name == "math_backend"


def test_a_workaround_does_not_turn_a_refusal_of_pytorchs_into_a_failure(lab, tmp_path):
    (cell,) = lab.stock("vocab_parallel_cross_entropy", dtype="fp16", autocast="off", out=tmp_path)
    assert ([each.name for each in cell.skips if each.refusal], cell.workaround.name) == (["smoothed"], "fp32")
