"""What `conformance init` writes, down to the steps of its workflow."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

from conformance import cases
from conformance.cli.main import main
from conformance.matrix.load import load_matrix

from .support import ROOT, in_turn, light_profiles_of, messages, op_named

WORKFLOW = ".github/workflows/conformance.yml"


@pytest.fixture(autouse=True)
def in_the_project(project, monkeypatch):
    monkeypatch.chdir(project.folder)


@pytest.mark.parametrize("op", in_turn(cases.op_names(), 3))
def test_each_wrapper_passes(lab, project, op):
    assert main(["init", "--op", op]) == 0
    dtype = "bf16+fp32" if op == "lstm_cell" else "bf16"
    # The placeholders are alike at every size, so the light profiles do.
    supports = json.dumps(light_profiles_of(op))
    matrix = project.folder / "matrix.yaml"
    matrix.write_text(re.sub(r"(# )?supports: .*", f"supports: {supports}", matrix.read_text()))
    (result,) = lab.run(load_matrix(matrix), dtype=dtype, autocast="bf16", world_size=2 if op_named(op).shards else 1)
    assert result.status == "pass", messages(result)


def test_an_op_of_ones_own_gets_a_wrapper_that_passes(lab, project):
    project.write(
        "ops/my op.py",
        """
        import torch
        from conformance import Op, Operand, Profile

        def inputs(p):
            gain = {"gain": Operand(torch.randn(p.width), "parameter")} if p.scaled else {}
            return {"x": torch.randn(p.rows, p.width), **gain}

        OP = Op(
            inputs=inputs,
            reference=lambda p, store, x, gain=1: store(x.view(p.rows, -1) / p.width + p.shift) * gain,
            call_function=lambda kernel, p, x, gain=None: kernel(x, gain, offset=p.shift),
            sizes={"rows": 8, "width": 48},
            options={"shift": 0.5, "scaled": True},
            profiles=[Profile("typical"), Profile("other", rows=3, width=70, shift=2.0, scaled=False)],
        )
        """,
    )
    assert main(["init", "--op", "ops/my op.py"]) == 0
    wrapper = (project.folder / "conformance_kernels.py").read_text()
    assert ("def my_op(x, gain, offset):" in wrapper, "x: (rows, width)" in wrapper) == (True, True), wrapper
    results = lab.run(load_matrix(project.folder / "matrix.yaml"), autocast="bf16", world_size=1)
    assert {result.status for result in results} == {"pass"}


def test_nothing_is_overwritten(project):
    matrix = project.write("matrix.yaml", "mine")
    assert main(["init"]) == 2
    assert (list(project.folder.iterdir()), matrix.read_text()) == ([matrix], "mine")


@pytest.mark.parametrize("before", [None, b"build", b"\xff\r\n/reports/latest/\r\n"])
def test_git_ignores_a_runs_output(project, before):
    if before:
        Path(".gitignore").write_bytes(before)
    subprocess.run(["git", "init", "--quiet"], check=True)
    assert main(["init", "--op=mse_loss"]) == 0
    assert subprocess.run(["git", "check-ignore", "--quiet", "reports/latest/index.html"], check=False).returncode == 0
    after = Path(".gitignore").read_bytes()
    assert (after.startswith(before or b""), after.count(b"reports")) == (True, 1)


def test_every_workflow_takes_the_merges_first_parent_and_node_24_actions():
    first_on_node_24 = {
        "checkout": 5,
        "setup-python": 6,
        "upload-artifact": 6,
        "upload-pages-artifact": 5,
        "deploy-pages": 5,
    }
    assert main(["init", "--op=mse_loss"]) == 0
    for file in (Path(WORKFLOW), *ROOT.glob(".github/workflows/*.yml")):
        for name, job in yaml.safe_load(file.read_text())["jobs"].items():
            assert job.get("env", {}).get("BASE_COMMIT") == ("${{ github.sha }}^1" if name == "gate" else None)
            for action, major in (step["uses"].split("@v") for step in job["steps"] if "uses" in step):
                assert int(major) >= first_on_node_24[action.removeprefix("actions/")], (file, action)


@pytest.mark.thorough
def test_the_workflow_passes_the_first_pull_request_and_stops_a_regression(project, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("runner")
    env = project.env | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    env |= {"PYTHONPATH": str(temporary / "site"), "GITHUB_STEP_SUMMARY": str(temporary / "summary.md")}

    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], text=True).strip()

    def commit():
        git("add", "--all")
        git("commit", "--quiet", "--allow-empty", "--message=change")
        return git("rev-parse", "HEAD")

    def pull_request(base, head):
        merge = git("commit-tree", f"{head}^{{tree}}", "-p", base, "-p", head, "-m", "merge")
        variables = {"GITHUB_SHA": merge, "RUNNER_TEMP": str(temporary / head)}
        for name, value in workflow["jobs"]["gate"]["env"].items():
            variables[name] = value.replace("${{ github.sha }}", merge)
        scripts = [step["run"] for step in workflow["jobs"]["gate"]["steps"] if "run" in step][1:]
        return [subprocess.run(["bash", "-ec", each], env=env | variables, check=False).returncode for each in scripts]

    git("init", "--quiet")
    project.write(".gitignore", "__pycache__")
    empty = commit()
    assert main(["init", "--op=mse_loss"]) == 0
    workflow = yaml.safe_load(Path(WORKFLOW).read_text())
    zipfile.ZipFile(workflow["env"]["SUITE"]).extractall(temporary / "site")
    matrix = yaml.safe_load(Path("matrix.yaml").read_text())
    project.write("matrix.yaml", yaml.dump(matrix | {"dtypes": "bf16", "autocast": "off", "world_sizes": 1}))
    adopted = commit()
    assert pull_request(empty, adopted) == [0, 0, 0]

    wrapper = Path("conformance_kernels.py")
    wrapper.write_text(wrapper.read_text().replace("reduction=reduction)", "reduction=reduction).to(input.dtype)"))
    assert pull_request(adopted, commit()) == [0, 0, 1]
    assert "output: fp32 → bf16" in (temporary / "summary.md").read_text()
