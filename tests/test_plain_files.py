"""A plain reference or a KernelBench problem in the place of an op file, and what `check` adds for any op."""

import re
import shlex

import pytest

from conformance.errors import UsageError
from conformance.report.diagnosis import diagnose

from .support import failed_checks

ONE_CELL = ["--device", "cpu", "--dtype", "fp16", "--autocast", "off", "--world-size", "1"]
SMALL = {"skip_profiles": [f"{kind}_{size}" for kind in ("odd", "long", "many") for size in ("rows", "width")]}
SWIGLU = """
import torch

def reference(gate, up):
    return torch.nn.functional.silu(gate) * up

def example(rows=16, width=64):
    return torch.randn(2, rows, width, requires_grad=True).unbind()
"""
KERNELS = """
import torch

def sound(gate, up):
    return (torch.nn.functional.silu(gate.float()) * up).to(gate.dtype)

def overflows(gate, up):
    return gate * gate.exp() / (1 + gate.exp()) * up

def forward_only(gate, up):
    return sound(gate, up).detach()

def wrong_at_one_width(gate, up):
    return sound(gate, up) * (2 if gate.shape[-1] == 320 else 1)

def wrong_off_rank_0(gate, up):
    return sound(gate, up) * (1 + torch.distributed.get_rank())
"""
PROBLEM = """
import torch

class Model(torch.nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.gemm = torch.nn.Linear(in_features, out_features)

    def forward(self, x):
        return self.gemm(torch.relu(x))

batch_size = 4096
in_features = 393216
out_features = 2 * 4096

def get_inputs():
    return [torch.rand(batch_size, in_features)]

def get_init_inputs():
    return [in_features, out_features]
"""
SOLUTION = """
import torch

class ModelNew(torch.nn.Module):
    relu = staticmethod(torch.relu)

    def __init__(self, in_features, out_features):
        super().__init__()
        self.w = torch.nn.Parameter(torch.randn(out_features, in_features))
        self.b = torch.nn.Parameter(torch.randn(out_features))

    def forward(self, x):
        return self.relu(x) @ self.w.T + self.b

class NoRelu(ModelNew):
    relu = staticmethod(torch.clone)
"""


@pytest.fixture
def swiglu(project):
    op, kernels = project.write("swiglu.py", SWIGLU), project.write("kernels.py", KERNELS)
    return lambda name: (str(op), f"{kernels}:{name}")


def test_a_plain_file_brings_ranks(lab, swiglu):
    sound = lab.cell(*swiglu("sound"), SMALL, dtype="bf16", world_size=2)
    assert (sound.status, sound.checks["ranks"].status) == ("pass", "pass")
    assert "ranks" in failed_checks(lab.cell(*swiglu("wrong_off_rank_0"), SMALL, world_size=2))


def test_its_repro_script_fails_until_the_kernel_is_fixed(lab, project, swiglu):
    result = lab.cell(*swiglu("overflows"), SMALL, dtype="fp16", out=project.folder)

    def status():
        return project.script(result.repro).returncode

    assert status() == 1
    project.write("kernels.py", f"{KERNELS}\noverflows = sound")
    assert status() == 0


def test_a_forward_only_kernel_is_told_how_to_say_so(lab, swiglu):
    undeclared = lab.cell(*swiglu("forward_only"), SMALL)
    assert failed_checks(undeclared) == {"backward"}
    assert "supports: {backward: false}" in diagnose(undeclared, None)
    declared = lab.cell(*swiglu("forward_only"), SMALL | {"backward": False}, world_size=2)
    assert (declared.status, declared.forward_only) == ("pass", True)
    assert "backward" in [skip.name for skip in declared.skips]


def test_a_built_in_op_takes_a_forward_only_kernel(lab, project):
    assert lab.cell("layer_norm", project.norm("return y.detach()"), {"backward": False}, dtype="bf16").status == "pass"
    assert lab.cell("layer_norm", "torch.nn:LayerNorm", {"backward": False}).status == "pass"


@pytest.mark.parametrize("store", ["", "store, "])
def test_an_op_file_needs_no_marks_and_no_gradient(lab, project, store):
    op = project.write(
        "halved.py",
        f"""
        import torch
        from conformance import Op, Operand, Profile

        OP = Op(
            inputs=lambda p: {{"x": Operand(torch.randn(8, 32), "constant")}},
            reference=lambda p, {store}x: {"store" * bool(store)}(x.sin()) / 2,
            call_function=lambda kernel, p, x: kernel(x) / 2,
            profiles=[Profile("typical")],
        )
        """,
    )
    assert lab.cell(str(op), "torch:sin", dtype="bf16", world_size=2).status == "pass"
    result = lab.cell(str(op), "torch:cos", dtype="bf16", out=project.folder)
    assert failed_checks(result) == {"forward"}
    assert "rounding allows" in project.script(result.repro).stdout


@pytest.mark.thorough
def test_a_kernelbench_problem_is_shrunk_and_given_signed_inputs(lab, project):
    problem, solution = project.write("12_Relu_Gemm.py", PROBLEM), project.write("solution.py", SOLUTION)
    result = lab.cell(str(problem), f"{solution}:ModelNew", dtype="bf16")
    assert result.status == "pass"
    assert re.search(r"batch_size 4096 → \d+, in_features 393216 → \d+, out_features 8192 → \d+", result.notes[0])
    wrong = {failure.profile for _, failure in lab.cell(str(problem), f"{solution}:NoRelu").failures()}
    assert "signed" in wrong
    assert "example" not in wrong
    assert re.search(r"written for did not run: judging it takes about [\d,]+ GB", result.skips[-1].message)


def test_a_kernelbench_solution_runs_at_its_real_size(lab, project):
    problem = PROBLEM.replace("= 4096", "= 24").replace("393216", "2048").replace("2 * 4096", "256")
    tuned = """
class Tuned(ModelNew):
    def forward(self, x):
        y = super().forward(x)
        return y * 1.01 if x.shape == (24, 2048) else y

class Particular(ModelNew):
    def forward(self, x):
        assert x.shape == (24, 2048)
        return super().forward(x)
"""
    problem, solution = project.write("1_Gemm.py", problem), project.write("solution.py", SOLUTION + tuned)
    wrong, particular = (lab.cell(str(problem), f"{solution}:{name}") for name in ("Tuned", "Particular"))
    assert {failure.profile for _, failure in wrong.failures()} == {"real_size"}
    assert (particular.status, list(particular.profiles)) == ("pass", ["real_size"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("def reference(x): return x", "must define reference and example"),
        (SWIGLU.replace("* up", "@ up"), "the reference raised RuntimeError"),
        (SWIGLU + "fixed = ['upp']", "did you mean 'up'"),
    ],
    ids=["no example", "a reference that raises", "a misspelt argument"],
)
def test_a_bad_file_is_named(lab, project, text, words):
    with pytest.raises(UsageError, match=words):
        lab.cell(str(project.write("bad.py", text)), "torch:mul")


def test_size_adds_one_profile(project, swiglu):
    finished = project.run(
        "check", *swiglu("wrong_at_one_width"), *ONE_CELL, "--no-advice", "--size", "rows=3, width=320"
    )
    (cell,) = project.results()["cells"]
    assert finished.returncode == 1
    assert {each["profile"] for each in cell["checks"]["forward"]["failures"]} == {"rows=3,width=320"}
    assert cell["profiles"]["example"]["sizes"] == {"rows": 16, "width": 64}
    assert "expected each size once" in project.run("check", *swiglu("sound"), "--size", "rows=0").stderr


@pytest.mark.parametrize(
    ("name", "text"), [("swiglu.py", SWIGLU), ("problems/12_Relu_Gemm.py", PROBLEM)], ids=["plain", "problem"]
)
@pytest.mark.thorough
def test_init_and_bench_take_such_a_file(project, name, text):
    project.write(name, text)
    assert project.run("init", "--op", name).returncode == 0
    finished = project.run("bench", *ONE_CELL)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    (cell,) = project.results("reports/latest/bench")["cells"]
    assert [each["phase"] for each in cell["timings"]] == ["forward", "forward+backward"]


def test_a_kernel_that_only_refuses_an_option_is_told_what_to_declare(lab, project):
    target = project.norm("assert bias is not None or weight is None, 'a bias is needed'")
    told = diagnose(lab.cell("layer_norm", target, out=project.folder), None)
    assert "supports:\n" in told
    flag = shlex.split(re.search(r"--supports ('.*')", told)[1])
    assert project.run("check", "layer_norm", target, *ONE_CELL, "--supports", *flag).returncode == 0
    also_wrong = project.norm("assert bias is not None or weight is None\nreturn 2 * y")
    assert not lab.cell("layer_norm", also_wrong).accepted_options
