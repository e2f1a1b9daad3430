"""The commands, run as a user runs them."""

import subprocess
import sys
import xml.etree.ElementTree as ElementTree

import pytest

from conformance.cli.main import main

from .support import ROOT

ONE_CELL = ["--dtype=fp32", "--autocast=off", "--device=cpu", "--world-size=1"]
MATRIX = """
    dtypes: [fp32, bf16]
    autocast: [off]
    devices: [cpu]
    world_sizes: [1]
    kernels: [{name: mine, op: layer_norm, target: "../kernels.py:norm", supports: {skip_profiles: [search]}}]
"""
WRONG_IN_BF16 = "y = y + (x.dtype == torch.bfloat16)"


def test_check_passes_a_sound_kernel_whatever_pytest_is_configured_to_do(project):
    project.norm("print('chatter')")
    project.write("pytest.ini", "[pytest]\naddopts = --no-such-flag")
    project.write("conftest.py", "raise SystemExit")
    project.env["PYTEST_ADDOPTS"] = "--nor-this"
    done = project.run("check", "layer_norm", "kernels.py:norm", "--dtype=bf16+fp32", "--autocast=bf16", "--effort=0.1")
    assert done.returncode == 0, done.stderr
    assert "chatter" not in done.stdout + done.stderr
    results = project.results()
    assert (results["format"], results["seed"], results["complete"]) == (1, 0, True)
    assert len(results["cells"]) == 6
    first = results["cells"][0]
    assert (first["id"], first["status"], first["autocast"]) == ("layer_norm-norm-bf16+fp32-bf16-cpu-1", "pass", "bf16")
    assert (first["known"], first["workaround"], first["repro"]) == (None, None, None)
    assert (project.folder / "reports/latest/index.html").exists()


def test_a_failure_is_diagnosed_once_and_exits_1(project):
    project.norm(WRONG_IN_BF16)
    project.write("ci/matrix.yaml", MATRIX.replace("[off]", "[off, bf16]"))
    done = project.run("run", "--matrix", project.folder / "ci/matrix.yaml", "--out", project.folder / "out", cwd="/")
    assert done.returncode == 1
    assert done.stdout.count("FAIL layer_norm · mine · bf16") == 1
    assert "the rounding floor" in done.stdout
    assert "likewise  1 more: bf16-bf16-cpu-1" in done.stdout
    assert "4/4 cells" in done.stderr


def test_known_issues_forgive_the_exit_status_only_and_strict_fails_on_stale_ones(project):
    project.norm(WRONG_IN_BF16)
    project.write("ci/matrix.yaml", MATRIX + "    known_issues: known.yaml")
    entry = "- {kernel: mine, op: layer_norm, dtype: bf16, check: forward, reason: Off by one.}\n"
    project.write("ci/known.yaml", entry + entry.replace("bf16", "fp32"))
    done = project.run("run", "--matrix=ci/matrix.yaml")
    assert done.returncode == 0
    assert "stale known issue at ci/known.yaml:2" in done.stdout
    failing = project.results()["cells"][1]
    assert (failing["status"], failing["known"][0]["reason"]) == ("fail", "Off by one.")
    assert project.run("run", "--matrix=ci/matrix.yaml", "--strict", "--dtype=fp32").returncode == 1


@pytest.mark.thorough
def test_results_do_not_depend_on_the_number_of_workers(project):
    def run(*workers):
        filters = ["--op=dropout,layer_norm", "--dtype=bf16", "--autocast=fp16", "--device=cpu"]
        assert project.run("run", *filters, *workers).returncode == 0
        return [{**cell, "seconds": None, "advice_seconds": None} for cell in project.results()["cells"]]

    assert run("-n1") == run("-n2")


def test_no_isolate_runs_the_kernel_in_the_command_itself(project):
    project.norm("open('pid', 'w').write(str(os.getpid()))")
    with project.start("check", "layer_norm", "kernels.py:norm", *ONE_CELL, "--no-isolate", "--effort=0.02") as process:
        process.communicate()
    assert (process.returncode, (project.folder / "pid").read_text()) == (0, str(process.pid))


def test_testing_nothing_is_not_a_pass(project):
    done = project.run("check", "layer_norm", project.norm(""), "--supports={dtypes: bf16}", *ONE_CELL)
    assert done.returncode == 2
    assert "nothing was tested" in done.stderr


def test_a_required_device_that_did_not_run_fails_the_run(project):
    filters = ["--op=rms_norm", "--kernel=torch", *ONE_CELL[:2], "--world-size=1", "--device=cpu,npu"]
    done = project.run("run", *filters, "--require=cpu", "--require=npu")
    assert done.returncode == 2
    assert "--require npu: no npu cell ran: no npu device is available" in done.stderr
    assert [cell["status"] for cell in project.results()["cells"]] == ["pass", "not_run"]


def test_list_prints_the_cells(project):
    done = project.run("list", "--op=lstm", "--kernel=torch", "--dtype=fp32", "--dtype=half", *ONE_CELL[1:])
    assert done.stdout.split() == ["lstm-torch-fp32-off-cpu-1", "lstm-torch-fp16-off-cpu-1"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("rnu", "did you mean 'run'?"),
        ("run --dtypes fp32", "did you mean '--dtype'?"),
        ("run --matrix absent.yaml", "absent.yaml: cannot read it"),
        ("run --timeout 0", "positive number of seconds"),
        ("run --op=--", "--op needs a value"),
        ("run -n many", "whole number"),
        ("check layernorm torch:relu", "OP: unknown op 'layernorm'; did you mean 'layer_norm'?"),
        ("check lstm torch.nn:LSTM --supports {dtype:", "--supports:1:8: broken YAML"),
        ("check lstm torch.nn::LSTM", "as file.py:name or package.module:name"),
        ("run --shard 0/2", "with I from 1 to N"),
        ("run --require cdua", "did you mean 'cuda'?"),
        ("run --require cuda --device cpu", "select no cuda cell"),
        ("run --world-size 100000", "more ranks than this machine can hold"),
        ("run --world-size " + ",".join(map(str, range(1, 2000))), "the most is 1,000,000"),
        ("init --op layernorm", "did you mean 'layer_norm'?"),
        ("report absent.json", "absent.json: cannot read it"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_usage_is_one_line_and_exit_2(arguments, expected, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line
    assert not list(tmp_path.iterdir())


@pytest.mark.thorough
def test_plain_pytest_runs_the_default_matrix(project):
    junit = project.folder / "junit.xml"
    chosen = "layer_norm-torch-fp32-off-cpu-1 or rnnt_loss-torch-bf16-off-cpu-1 or mse_loss-torch-fp16-off-cpu-2"
    options = ["-n2", f"--junitxml={junit}", "-p", "no:cacheprovider"]
    done = project.run("cases/", "-k", chosen, *options, module="pytest", cwd=ROOT)
    assert done.returncode == 0, done.stdout
    assert {case.get("name") for case in ElementTree.parse(junit).iter("testcase")} == set(chosen.split(" or "))


def test_the_plugin_adds_cells_to_a_users_tests_and_lf_reruns_them(project):
    project.norm(WRONG_IN_BF16)
    project.write("ci/matrix.yaml", MATRIX)
    project.write("test_own.py", "def test_own(): pass")
    arguments = ["-p", "conformance.plugin", "--conformance-matrix=ci/matrix.yaml"]
    first = project.run(*arguments, module="pytest").stdout
    assert "1 failed, 2 passed" in first
    assert "the rounding floor" in first
    again = project.run(*arguments, "--lf", module="pytest").stdout
    assert "1 failed" in again
    assert "passed" not in again


def test_the_plugin_is_inert_until_asked(project):
    project.write("matrix.yaml", "not: [a, matrix")
    project.write(
        "test_own.py", "import sys\ndef test_own(): assert not {'torch', 'conformance.running'} & set(sys.modules)"
    )
    assert "1 passed" in project.run("-p", "conformance.plugin", module="pytest", fresh=True).stdout


def test_only_workers_import_torch():
    code = "import sys; from conformance.cli import accept, gate, init, report, run; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0
