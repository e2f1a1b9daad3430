"""Many candidates for one problem: `Judge`, `check` with several targets, and Triton's autotuner."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from conformance import Judge, verify

from .support import alone, checks_of, text_of

pytestmark = pytest.mark.usefixtures("seeded")


def example():
    return tuple(torch.randn(16, 64).bfloat16().requires_grad_() for _ in range(2))


def swiglu(gate, up):
    return F.silu(gate) * up


def spoils_everything(gate, up):
    torch.set_default_dtype(torch.float64), torch.set_grad_enabled(False), torch.manual_seed(5)
    return swiglu(gate.data.mul_(2), up.data.zero_())


CANDIDATES = [
    lambda gate, up: (F.silu(gate.float()) * up).to(gate.dtype),
    spoils_everything,
    lambda gate, up: gate * (1 / (1 + (-gate).exp())) * up,
    lambda gate, up: swiglu(gate, up) * (1 + (gate.shape[-1] == 1 and up.stride(0) > 1)),
    lambda gate, up: swiglu(gate, up),
]


def test_each_verdict_is_the_one_that_verify_gives():
    judge = Judge(swiglu, args := example(), effort=0.1)
    assert [str(judge(each)) for each in CANDIDATES] == [
        str(verify(each, swiglu, args, effort=0.1)) for each in CANDIDATES
    ]


def test_the_reference_is_not_called_again_but_as_a_kernel_and_a_wrong_one_ends_at_once():
    calls = []

    def reference(gate, up):
        calls.append("reference")
        return swiglu(gate, up)

    def wrong(gate, up):
        calls.append("kernel")
        return gate * up

    judge = Judge(reference, example(), effort=0.1)
    assert judge(CANDIDATES[0]).ok
    calls.clear()
    assert judge(CANDIDATES[0]).ok
    assert checks_of(judge(wrong, first=True)) == {"forward"}
    assert sorted(calls) == ["kernel", "reference", "reference"]


def test_modules_are_judged_on_their_own_state():
    judge = Judge(nn.Linear(8, 4), (torch.randn(6, 8),), effort=0.02)
    assert [
        judge(each).ok for each in (nn.Linear(8, 4), nn.Sequential(nn.Linear(8, 4), nn.ReLU()), nn.Linear(8, 4))
    ] == [True, False, True]


def test_a_result_alone_is_judged_as_a_tuners_hook_must():
    judge = Judge(swiglu, args := example(), stress=False)
    judge.assert_result(swiglu(*args).detach(), None)
    with pytest.raises(AssertionError, match="forward"):
        judge.assert_result(1.05 * swiglu(*args).detach(), None)


def test_an_upstream_gradient_may_be_named_in_in_place():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, gradient: gradient.contiguous().mul_(2))

    kernel = Double.apply
    args = (torch.randn(4, 8, requires_grad=True),)
    verdict = alone(kernel, lambda x: 2 * x, args)
    assert (checks_of(verdict), "with copies of its inputs" in text_of(verdict)) == ({"inputs_untouched"}, True)
    assert alone(kernel, lambda x: 2 * x, args, in_place=["output.grad"]).ok
    assert alone(lambda x: kernel(x.mul_(1.5) / 1.5), lambda x: 2 * x, args, in_place=["output.grad"]).failures


def test_check_survives_its_targets_and_ranks_those_that_pass(project):
    project.write("double.py", "import torch\nreference = lambda x: 2 * x\nexample = (torch.randn(8, 32),)")
    bodies = {
        "slow": "time.sleep(0.001)",
        "fast": "",
        "wrong": "x = -x",
        "crashes": "os.abort()",
        "hangs": "time.sleep(99)",
        "broken": "(",
    }
    for name, body in bodies.items():
        project.write(f"{name}.py", f"import os, time\ndef kernel(x):\n    {body}\n    return x + x")
    cell = ["--dtype=fp32", "--autocast=off", "--device=cpu", "--quick", "--timeout=4", "--no-advice"]
    done = project.run("check", "double.py", *(f"{name}.py:kernel" for name in bodies), *cell)
    statuses = [each["status"] for each in project.results()["cells"]]
    assert (done.returncode, statuses) == (1, ["pass", "pass", "fail", "crash", "timeout", "fail"]), done
    ranking = done.stdout.partition("fastest first")[2].split()
    assert [word for word in ranking if word.endswith(":kernel")] == ["fast.py:kernel", "slow.py:kernel"]


TUNED = """
import torch, triton, triton.language as tl
from conformance import verify

@triton.autotune([triton.Config({"BLOCK": each}) for each in (1024, 2048, 512)], key=["width"])
@triton.jit
def _double(x, y, width, LOOPS: tl.constexpr, BLOCK: tl.constexpr):
    for start in range(0, 2048 if LOOPS or BLOCK > 512 else 1, BLOCK):
        at = start + tl.arange(0, BLOCK)
        row = tl.program_id(0) * width
        tl.store(y + row + at, 2 * tl.load(x + row + at, at < width), at < width)

def double(x, loops):
    y = torch.zeros(x.shape)
    _double[len(x),](x.contiguous(), y, x.shape[1], loops)
    return y

for loops in (True, False):
    print(verify(lambda x: double(x, loops), lambda x: 2 * x, (torch.randn(2, 64),)))
"""


def test_each_configuration_of_an_autotuned_kernel_is_judged_under_the_interpreter(project):
    pytest.importorskip("triton")
    project.write("tuned.py", TUNED)
    project.env["TRITON_INTERPRET"] = "1"
    sound, _, faulty = " ".join((done := project.run(module="tuned", fresh=True)).stdout.split()).partition("FAIL")
    assert (sound.startswith("PASS"), "too many programs" in sound) == (True, True), done
    assert "autotuned with _double at {BLOCK: 512," in faulty
    assert '"usual_width"' in faulty


UNMASKED = """
import torch, triton, triton.language as tl
from conformance import verify

@triton.jit
def _double(x, y, size, MASKS: tl.constexpr):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y + at, 2 * tl.load(x + at, at < size), at < size if MASKS else None)

def double(x, masks):
    y = torch.empty(x.shape)
    _double[triton.cdiv(x.numel(), 1024),](x.contiguous(), y, x.numel(), masks)
    return y

for masks in (True, False):
    print({each.check for each in verify(lambda x: double(x, masks), lambda x: 2 * x, (torch.randn(16, 64),)).failures})
"""


def test_a_store_without_its_mask_fails_under_the_interpreter_and_the_process_lives(project):
    pytest.importorskip("triton")
    project.write("unmasked.py", UNMASKED)
    project.env["TRITON_INTERPRET"] = "1"
    assert (done := project.run(module="unmasked", fresh=True)).stdout.splitlines() == ["set()", "{'in_bounds'}"], done


ADDING = """
import torch, triton, triton.language as tl
from conformance import verify

@triton.jit
def _add(x, total, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.atomic_add(total + at, tl.load(x + tl.program_id(0) * 8 + at, at < 8), at < 8)

for resets in ({"reset_to_zero": ["total"]}, {"restore_value": ["total"]}, {}):
    tuned = triton.autotune([triton.Config({"BLOCK": each}) for each in (8, 16)], key=[], **resets)(_add)

    def column_sums(x):
        tuned[len(x),](x.contiguous(), total := torch.zeros(8))
        return total

    verdict = verify(column_sums, lambda x: x.sum(0), (torch.randn(2, 8),), stress=False)
    print(verdict.ok, "on the call that tunes it" in str(verdict), len(tuned.cache))
"""


def test_the_trial_runs_of_the_autotuner_must_leave_no_trace(project):
    pytest.importorskip("triton")
    project.write("adding.py", ADDING)
    project.env["TRITON_INTERPRET"] = "1"
    done = project.run(module="adding", fresh=True)
    assert done.stdout.splitlines() == ["True False 0", "True False 0", "False True 0"], done


def test_pytorchs_own_test_case_finds_no_switch_changed(project):
    source = """
    import unittest
    import torch
    from torch.testing._internal.common_utils import TestCase
    from conformance import assert_conforms

    class Test(TestCase):
        def test_it(self):
            assert_conforms(torch.neg, torch.neg, (torch.randn(4, 8),), stress=False)

    unittest.main()  # where CI is set, PyTorch's run_tests needs a package for XML reports
    """
    project.write("own_case.py", source)
    assert (done := project.run(module="own_case")).returncode == 0, done.stderr
