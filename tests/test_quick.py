"""`--quick` does less, says so, and never stands in for a full run."""

import pytest

from conformance import Op, Profile
from conformance.cli.main import main

from .support import op_named

WRONG_ON_MANY_ROWS = "y = y + (x.numel() > 500_000)"


def everyday(op):
    return {each.name for each in op.profiles if op.is_everyday(each)}


def test_everyday_profiles_have_options_and_no_extremes():
    assert everyday(op_named("cross_entropy")) == {
        "typical",
        "per_sample",
        "sum",
        "ignored",
        "weighted",
        "smoothed",
        "smoothed_weighted",
        "spatial",
    }
    assert {"odd", "two_dims"} < everyday(op_named("layer_norm")) - {"tall", "usual_rows", "offset"}


def test_everyday_data_must_be_declared():
    with pytest.raises(ValueError, match="everyday_data: unknown data setting 'sd'"):
        Op(
            inputs=dict,
            reference=dict,
            call_function=dict,
            profiles=[Profile("a")],
            data={"std": 1},
            everyday_data=["sd"],
        )


def test_a_quick_run_is_partial_and_the_gate_and_resume_know_it(project, capsys, monkeypatch):
    check = ["check", "layer_norm", project.norm(WRONG_ON_MANY_ROWS), "--device=cpu", "--no-advice"]
    done = project.run(*check, "--quick", "--out=quick")
    assert (done.returncode, "partial run" in done.stdout) == (0, True), done.stdout
    results = project.results("quick")
    assert results["partial"]
    assert [cell["id"].split("-")[2:] for cell in results["cells"]] == [
        [*precision.split(), "cpu", "1"]
        for precision in (
            "fp32 off",
            "fp32 fp16",
            "fp32 bf16",
            "fp16 off",
            "bf16 off",
            "fp16+fp32 off",
            "bf16+fp32 off",
        )
    ]
    assert {name for cell in results["cells"] for name in cell["profiles"]} == everyday(op_named("layer_norm"))
    assert "is partial" in (project.folder / "quick/index.html").read_text()

    monkeypatch.chdir(project.folder)
    assert main(["gate", "quick", "quick"]) == 2
    assert "made with --quick" in capsys.readouterr().err
    full = project.run(*check, "--dtype=fp32", "--autocast=off", "--world-size=1", "--resume", "--out=quick")
    assert (full.returncode, "--quick has changed" in full.stderr) == (1, True), full.stderr


def test_quick_refuses_further_ranks(project):
    done = project.run("run", "--quick", "--world-size=2")
    assert (done.returncode, "--quick runs on one rank" in done.stderr) == (2, True)
