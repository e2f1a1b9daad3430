"""`conformance bench`. Where time matters, the kernel fakes the clock, so no test depends on the machine's speed."""

import json
import subprocess
import sys

import pytest
import torch

from conformance import Op, Profile
from conformance.benchmarking import timed_kernel
from conformance.cases import ctc_loss, layer_norm, linear
from conformance.cli.main import main
from conformance.devices import device_named
from conformance.spec.precision import Precision

from .support import ONLY_ONE, problem_of

ONE_CELL = ["--dtype=bf16", "--autocast=off", "--device=cpu", f"--supports={json.dumps(ONLY_ONE)}"]
# The clock stands still, but for a microsecond at each look and for what the kernel spends.
FAKE_CLOCK = """
from conformance.benchmarking import timed_kernel
now, seen = [0.0], set()
def look():
    now[0] += 1e-6
    return now[0]
timed_kernel.perf_counter = look
def spend(seconds):
    now[0] += seconds
"""


def why_untimed(cell, size, phase):
    return next(each["message"] for each in cell["not_timed"] if (each["size"], each["phase"]) == (size, phase))


def bench(project, target, *flags):
    process = project.run("bench", "layer_norm", target, *ONE_CELL, *flags)
    return process, project.results("reports/latest/bench")["cells"]


@pytest.mark.thorough
def test_the_clock_holds_the_kernel_and_not_its_compilation(project):
    body = """
    spend(0.002 if x.shape in seen else 100)
    seen.add(x.shape)
    if y.requires_grad:
        y.register_hook(lambda _: spend(0.003 * (1 + rank)))
    """
    process, (alone, paired) = bench(project, project.norm(body, FAKE_CLOCK), "--size=small", "--threads=2")
    assert process.returncode == 0, process.stderr
    medians = {each["phase"]: each["median"] for each in alone["timings"] + paired["timings"]}
    assert medians == pytest.approx({"forward": 0.002, "forward+backward": 0.005, "step": 0.008}, rel=0.01)
    forward = alone["timings"][0]
    assert (forward["threads"], forward["sizes"]) == (2, {"rows": 128, "width": 256})
    assert forward["speedup"] == pytest.approx(1e-6 / 0.002, rel=0.01)

    kept = project.folder / "reports/latest/bench/benchmark.json"
    theirs = {each["params"]["phase"]: each["stats"]["median"] for each in json.loads(kept.read_text())["benchmarks"]}
    assert theirs == pytest.approx(medians, rel=0.01)
    compared = subprocess.run(
        [sys.executable, "-m", "pytest_benchmark", "compare", kept], capture_output=True, text=True
    )
    assert "layer_norm-norm-bf16-off-cpu-2-small-step" in compared.stdout


@pytest.mark.parametrize(
    ("mishap", "status", "said"),
    [
        ("os.kill(os.getpid(), signal.SIGSEGV)", "crash", "SIGSEGV"),
        ("time.sleep(1000)", "timeout", "still running"),
        ("raise ValueError('too wide')", "fail", "too wide"),
    ],
)
@pytest.mark.thorough
def test_trouble_at_a_benchmarks_size_costs_its_cell_alone(project, mishap, status, said):
    target = project.norm(f"if rank == 1 and shape == (768,): {mishap}")
    timeout = 10 if status == "timeout" else 300
    process, (alone, paired) = bench(project, target, "--size=small,typical", f"--timeout={timeout}")
    assert (process.returncode, alone["status"], len(alone["timings"])) == (1, "pass", 4)
    assert (paired["status"], [each["size"] for each in paired["timings"]]) == (status, ["small"])
    assert said in paired["reason"]
    assert "typical size" in why_untimed(paired, "typical", "step")


def test_a_size_that_is_too_slow_or_too_large_is_left_out_and_is_no_failure(project):
    body = """
    if shape == (4096,):
        raise torch.OutOfMemoryError("no room")
    spend(1.0)
    """
    target = project.norm(body, FAKE_CLOCK)
    process, (cell,) = bench(project, target, "--world-size=1")
    assert {each["size"] for each in cell["timings"]} == {"small"}
    assert "--size typical" in why_untimed(cell, "typical", "forward")
    process, (cell,) = bench(project, target, "--world-size=1", "--size=typical,large", "--resume")
    assert (process.returncode, {each["size"] for each in cell["timings"]}) == (0, {"typical"})
    assert "no room" in why_untimed(cell, "large", "forward")


def test_an_op_with_no_stock_kernel_and_no_sizes_is_timed_against_its_reference(project):
    project.write(
        "square.py",
        """
        import torch
        from conformance import Op, Profile
        square = torch.square
        OP = Op(
            inputs=lambda p: {"x": torch.randn(p.rows)},
            reference=lambda p, store, x: x * x,
            call_function=lambda kernel, p, x: kernel(x),
            sizes={"rows": 64},
            profiles=[Profile("typical")],
        )
        """,
    )
    project.run("bench", "square.py", "square.py:square", *ONE_CELL[:3], "--world-size=1")
    (cell,) = project.results("reports/latest/bench")["cells"]
    assert [(each["size"], each["control"]) for each in cell["timings"]] == [("typical", "reference")] * 2


def timed_kernel_of(kernel, op, dtype="fp32", autocast="off"):
    problem = problem_of(op, Precision.named(dtype, autocast))
    return timed_kernel.TimedKernel(kernel, problem, device_named("cpu"))


def test_memory_is_counted_in_bytes():
    one = 37 * 96 * 2
    triple = timed_kernel_of(lambda x, *_, **__: (x * 3).exp(), layer_norm.OP, "bf16")
    assert triple.footprint("forward")[0].model_dump() == {
        "peak_bytes": pytest.approx(2 * one, abs=64),
        "saved_bytes": None,
    }
    assert triple.footprint("forward+backward")[0].saved_bytes == one


def test_every_call_pays_for_autocasts_copy_of_the_weights():
    under_autocast = timed_kernel_of(torch.nn.functional.linear, linear.OP, autocast="bf16")
    saved = [under_autocast.footprint("forward+backward")[0].saved_bytes for _ in range(2)]
    assert saved == [(37 * 96 + 40 * 96) * 2] * 2


def test_the_ops_own_code_is_not_timed_and_each_call_gets_fresh_inputs():
    sums, hooked = [], []

    def in_place(log_probs, *args, **kwargs):
        sums.append(log_probs.sum().item())
        hooked.append(bool(log_probs._backward_hooks))
        return log_probs.mul_(2).sum()

    timed = timed_kernel_of(in_place, ctc_loss.OP)
    for phase in ("forward", "forward+backward", "forward+backward"):
        timed.seconds(phase)
    assert (len(set(sums)), hooked) == (1, [True, False, False, False])


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["layer_norm"], "--op layer_norm"),
        (["--size=huge"], "unknown size 'huge'"),
        (["--threads=0"], "whole number"),
        (["--supports={}"], "bench OP TARGET"),
    ],
)
def test_bad_usage(arguments, said, capsys):
    assert main(["bench", *arguments]) == 2
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("sizes", "said"), [({"huge": {}}, "unknown size"), ({"small": {"row": 1}}, "did you mean 'rows'")]
)
def test_bad_bench_sizes(sizes, said):
    with pytest.raises(ValueError, match=said):
        Op(
            inputs=dict,
            reference=dict,
            call_function=dict,
            profiles=[Profile("a")],
            sizes={"rows": 1},
            bench_sizes=sizes,
        )
