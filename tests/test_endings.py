"""However a command ends, its exit status and its files tell the truth."""

import gzip
import json
import os
from unittest import mock

import pytest
from filelock import FileLock

from conformance.cli.main import main
from conformance.results.files import write_results
from conformance.results.model import Shard
from conformance.training.plan import Trained

from .samples import failing_cell, idle_cell, passing_cell, results_of
from .support import ONLY_ONE

ONE_CELL = ["--dtype=fp32", "--autocast=off", "--device=cpu", "--world-size=1"]


@pytest.fixture
def command(lab, project, monkeypatch, capsys):
    """Runs in this process and in the project, on the shared fork server."""
    launcher = mock.Mock(wraps=lab.launcher, scratch=lab.launcher.scratch, addresses=lab.launcher.addresses)
    launcher.close = lambda: None
    for module in ("launch", "items"):
        monkeypatch.setattr(f"conformance.running.{module}.new_launcher", lambda: launcher)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.chdir(project.folder)
    return lambda *arguments: (main(list(map(str, arguments))), "".join(capsys.readouterr()))


@pytest.fixture
def earlier(project):
    for folder in ("base", "reports/latest"):
        write_results(results_of(passing_cell()), project.folder / folder / "results.json")
    return project.folder / "reports/latest/results.json"


@pytest.mark.parametrize("has_results", [False, True])
def test_a_second_run_into_one_folder_is_refused(command, project, earlier, has_results):
    out = earlier.parent if has_results else project.write("empty/.lock", "").parent
    with FileLock(out / ".lock"):
        before = {path: path.read_bytes() for path in out.iterdir()}
        status, said = command("check", "layer_norm", project.norm(""), *ONE_CELL, "--out", out)
        assert (status, f"another run is writing to {out}" in said) == (2, True)
        assert {path: path.read_bytes() for path in out.iterdir()} == before


def test_a_run_holds_its_folder_while_its_cells_run(command, project):
    body = f"""
        import filelock, pytest
        pytest.raises(filelock.Timeout, filelock.FileLock({str(project.folder / "out/.lock")!r}).acquire, timeout=0)
    """
    assert command("check", "layer_norm", project.norm(body), *ONE_CELL, "--out=out", "-n0")[0] == 0


@pytest.mark.parametrize(("file", "text"), [("kernels.py", "def norm(:"), ("matrix.yaml", "kernels: [")])
def test_a_run_that_stops_on_bad_input_leaves_nothing_for_the_gate_to_pass(command, project, earlier, file, text):
    content = earlier.read_bytes()
    project.write("matrix.yaml", f"kernels: {{name: mine, op: layer_norm, target: '{project.norm('')}'}}")
    project.write(file, text)
    assert command("run", *ONE_CELL)[0] == 2
    status, said = command("gate", "base", "reports/latest")
    assert (status, "the latest run wrote no results" in said) == (2, True)
    assert earlier.with_name("results.previous.json").read_bytes() == content


@pytest.mark.parametrize(("chosen", "status"), [("layer_norm", 4), ("mine", 4), ("torch", 0), ("test_own", 0)])
def test_pytest_does_not_pass_a_kernel_that_never_ran(command, project, capsys, chosen, status):
    project.write("pytest.ini", "")
    project.write(f"test_own_{chosen}.py", "def test_own(): pass")
    mine = "{name: mine, op: layer_norm, target: 'torch:relu', requires: tritno}"
    axes = "ops: layer_norm, dtypes: fp32, autocast: off, devices: cpu, world_sizes: 1"
    project.write("matrix.yaml", f"{{{axes}, kernels: [torch, {mine}]}}")
    arguments = ["-p", "conformance.plugin", "--conformance-matrix=matrix.yaml", "--assert=plain", "-k", chosen]
    with mock.patch.dict("os.environ", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"):
        assert pytest.main(arguments) == status
    assert ("tritno is not installed" in capsys.readouterr().out) == bool(status)


def test_a_refused_join_leaves_nothing_for_the_gate_to_pass(command, project, earlier):
    write_results(results_of(passing_cell(), shard=Shard(index=1, count=2, matrix="")), project.folder / "part.json")
    assert command("report", "part.json", earlier, "--out=reports/latest")[0] == 2
    assert earlier.exists()  # since it was an input
    assert command("report", "part.json", "--out=reports/latest")[0] == 2
    assert command("gate", "base", "reports/latest")[0] == 2


@pytest.mark.parametrize("name", ["results.json.gz", "results.json"])
def test_results_over_the_limit_are_refused_unread(command, project, earlier, name):
    if name.endswith(".gz"):
        (project.folder / name).write_bytes(gzip.compress(b" " * 2**20) * 1500 + b"never reached")
    else:
        os.truncate(project.write(name, ""), 2**36)
    status, said = command("gate", "base", name)
    assert (status, f"{name}: it holds over 256 MiB" in said) == (2, True)


@pytest.mark.parametrize("error", [MemoryError(), KeyError("cell"), SystemExit(1)])
def test_no_fault_of_the_suite_reads_as_a_regression(command, earlier, monkeypatch, error):
    monkeypatch.setattr("conformance.cli.gate.compare", mock.Mock(side_effect=error))
    status, said = command("gate", "base", earlier)
    assert (status, repr(error) in said) == (2, True)


@pytest.mark.parametrize(("beside", "status"), [(passing_cell(), 2), (failing_cell(), 1)])
def test_a_cell_that_the_suite_could_not_judge_is_no_regression(command, earlier, beside, status):
    write_results(results_of(beside, idle_cell("error", dtype="fp16")), earlier)
    assert command("gate", "base", earlier)[0] == status


def test_a_training_that_broke_is_no_failure_of_its_recipe(command, monkeypatch):
    def train_all(trainings, site):
        return [(each, Trained([(1, 1.0)], 0, 0, []) if each.recipe == "fp32" else "no room") for each in trainings]

    monkeypatch.setattr("conformance.cli.train.train_all", train_all)
    status, said = command("train")
    assert (status, "could not be judged: no room" in said) == (2, True)


@pytest.mark.parametrize(("cell", "status"), [(passing_cell(), 0), (failing_cell(), 1)])
def test_a_reader_that_leaves_changes_neither_the_files_nor_the_status(project, earlier, cell, status):
    write_results(results_of(cell), earlier)
    reading, writing = os.pipe()
    os.close(reading)
    done = project.run("gate", "base", earlier, "--junitxml=gate.xml", stdout=writing)
    os.close(writing)
    assert (done.returncode, done.stderr) == (status, "")
    assert f'failures="{status}"' in (project.folder / "gate.xml").read_text()


def test_a_suite_error_without_isolation_is_told_once(command, project, monkeypatch):
    monkeypatch.setattr("conformance.checking.engine.fair_problem", mock.Mock(side_effect=KeyError("ours")))
    status, said = command("check", "layer_norm", project.norm(""), *ONE_CELL, "--dtype=bf16", "--no-isolate")
    assert (status, said.count("KeyError: 'ours'"), len(said.splitlines()) < 100) == (2, 1, True), said


def test_a_known_issue_of_a_misspelt_kernel_is_stale(command, project):
    mine = {"name": "mine", "op": "layer_norm", "target": project.norm(""), "supports": ONLY_ONE}
    project.write("matrix.yaml", json.dumps({"kernels": mine, "known_issues": "known.yaml"}))
    project.write("known.yaml", "- {kernel: mien, op: layer_norm, check: dtype, reason: Why.}")
    status, said = command("run", *ONE_CELL, "--strict", "-n0")
    assert (status, "known.yaml:1: the matrix has no layer_norm kernel 'mien'; did you mean 'mine'?" in said) == (
        1,
        True,
    )
