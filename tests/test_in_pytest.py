"""A library's own pytest suite: recording, known issues, the gate, the cache of failing inputs and repro scripts."""

import os
import pty
import signal
import subprocess
import sys

import pytest

KERNELS = """
import os
import torch

def double(x):
    {double}
    return x + x

def square(x):
    {square}
    return x * x
"""
TESTS = """
import pytest, torch
from conformance import assert_conforms
import kernels

@pytest.mark.parametrize("width", [32, 64])
def test_two(width):
    x = torch.randn(4, width, requires_grad=True)
    assert_conforms(lambda x: kernels.square(x), torch.square, (x,), effort=0.02)
    assert_conforms(kernels.double, lambda x: 2 * x, (x,), effort=0.02)
"""
ONLY_OUR_PLUGINS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "xdist.plugin,amp_conformance_plugin"}
OLD_FAULT = "x = x.nan_to_num()"


def library(project, double="", square=""):
    project.write("kernels.py", KERNELS.format(double=double, square=square))
    project.write("test_library.py", TESTS)
    project.write("pytest.ini", "[pytest]\nconformance_skip = many_rows long_dim7 cancel")
    project.env |= {"PYTHONDONTWRITEBYTECODE": "1"} | ONLY_OUR_PLUGINS


def run_tests(project, *arguments):
    return project.run("-q", *arguments, module="pytest")


def test_a_library_adopts_the_suite_and_ratchets(project):
    library(project, square=OLD_FAULT)
    first = run_tests(project, "--conformance-results", "first")
    assert ("2 failed" in first.stdout, "New faults: 2 extreme" in first.stdout) == (True, True), first.stdout
    assert "profiles  example" not in first.stdout
    assert "Added 1 known issue for 2 failing cells" in project.run("accept", "first").stdout

    base = run_tests(project, "--conformance-results", "base", "-n", "2")
    assert (base.returncode, "2 xfailed" in base.stdout, "Untried in" in base.stdout) == (0, True, True), base.stdout
    ops = [cell["op"].partition("::")[2] for cell in project.results("base")["cells"]]
    assert sorted(ops) == ["test_two[32]", "test_two[32] #2", "test_two[64]", "test_two[64] #2"]
    assert project.run("report", "base", "--out", "page").returncode == 0

    library(project, square=f"{OLD_FAULT} * (1 + (x.shape[-1] == 7))", double="assert x.shape[-1] != 129")
    beside = run_tests(project, "--conformance-results", "new", "-v", "-v")
    assert ("2 failed" in beside.stdout, "profiles  example" in beside.stdout) == (True, True), beside.stdout
    gate = project.run("gate", "base", "new")
    assert (gate.returncode, "narrow_width" in gate.stdout) == (1, True), gate.stdout

    library(project, double="assert x.shape[-1] != 768, 'too wide'")
    mended = run_tests(project, "--conformance-results", "new")
    assert ("2 passed" in mended.stdout, "Mended: the known issue at" in mended.stdout) == (True, True), mended.stdout
    gate = project.run("gate", "base", "new")
    assert (gate.returncode, "on which it raises AssertionError: too wide" in " ".join(gate.stdout.split())) == (
        1,
        True,
    )


def test_a_worker_that_crashes_is_recorded(project):
    library(project, double="x.shape[-1] == 32 and os._exit(3)")
    run_tests(project, "--conformance-results", "out", "-n", "1")
    statuses = {cell["op"].partition("::")[2]: cell["status"] for cell in project.results("out")["cells"]}
    assert statuses.pop("test_two[32] #2") == "crash"
    assert [*statuses.values()] == ["pass"] * 3


def test_a_failing_input_is_tried_first_next_time_and_has_a_script(project):
    library(project, double="x = x * (1 + (x.shape[-1] == 1 and x.stride(0) != 1))")
    found = run_tests(project, "-k", "32", "--conformance-effort", "50")
    (script,) = (line.split()[-1] for line in found.stdout.splitlines() if line.startswith("E") and " repro " in line)
    again = run_tests(project, "-k", "32", "--conformance-effort", "0.01", "-v", "-v")
    assert "profiles  example (4×32), width=1,x.layout=" in again.stdout, again.stdout

    project.env.pop("PYTHONPATH")
    assert "the fault is still there" in project.script(script).stdout
    library(project)
    assert (done := project.script(script)).returncode == 0, done


WAYS_TO_FAIL = {
    "wrong gradient": "return x + x.detach()",
    "overwritten input": "return x.mul_(2)",
    "overwritten upstream": "y = 2 * x; y.grad_fn and y.register_hook(lambda g: g * 1 + g.zero_()); return y",
    "wrong dtype": "return (2 * x).double()",
    "swallowed": "return 2 * x.nan_to_num()",
    "raised": "return 2 * x.view(-1).view_as(x)",
}


@pytest.mark.thorough
def test_each_kind_of_failure_has_a_script(project, monkeypatch):
    for name, value in ONLY_OUR_PLUGINS.items():
        monkeypatch.setenv(name, value)
    bodies = "\n".join(
        f"def kernel{n}(x):\n    if BROKEN: {body}\n    return 2 * x" for n, body in enumerate(WAYS_TO_FAIL.values())
    )
    source = f"""import os, pytest, torch
from conformance import assert_conforms
BROKEN = not os.path.exists("mended")
{bodies}
@pytest.mark.parametrize("number", range({len(WAYS_TO_FAIL)}))
def test_it(number):
    args = (torch.randn(4, 8, requires_grad=True),)
    assert_conforms(globals()[f"kernel{{number}}"], lambda x: 2 * x, args, stress=False)
"""
    project.write("test_kinds.py", source)
    run_tests(project, "--conformance-results", "out")
    scripts = [f"out/{cell['repro']}" for cell in project.results("out")["cells"]]
    # Each in a child of one process, which has imported torch.
    forking = """import os, runpy, sys, pytest, torch._dynamo, torch._inductor.config, conformance.api.verify
for script in sys.argv[1:]:
    if not (child := os.fork()):
        runpy.run_path(script)
    print("status", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)"""

    def statuses():
        done = subprocess.run(
            [sys.executable, "-c", forking, *scripts], cwd=project.folder, capture_output=True, text=True
        )
        return [line for line in done.stdout.splitlines() if line.startswith("status")], done.stdout

    assert (found := statuses())[0] == ["status 1"] * len(WAYS_TO_FAIL), found[1]
    project.write("mended", "")
    assert (found := statuses())[0] == ["status 0"] * len(WAYS_TO_FAIL), found[1]


def test_a_long_assertion_shows_progress_and_says_how_far_it_got(project):
    library(project, square="__import__('time').sleep(0.1)")
    ours, theirs = pty.openpty()
    as_on_a_terminal = {
        "stdout": theirs,
        "stderr": theirs,
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    }
    with project.start("-k", "32", "--conformance-results=out", module="pytest", **as_on_a_terminal) as process:
        os.close(theirs)
        shown = b""
        while b"judging <lambda>" not in shown:
            shown += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        with pytest.raises(OSError, match="Input/output"):  # noqa: PT012
            while True:
                shown += os.read(ours, 4096) or os.read(-1, 1)
    os.close(ours)
    assert b"KeyboardInterrupt: while judging <lambda>" in shown
    assert project.results("out")["complete"] is False
