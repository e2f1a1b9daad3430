"""The core alone: a live callable in, a verdict out, and the caller's state as it was."""

import contextlib
import random
import subprocess
import sys

import numpy
import pytest
import torch
import torch.nn.functional as F
from conformance.cases._losses import reduce

from conformance import torch_state
from conformance.cases import mse_loss
from conformance.checking.engine import check_kernel
from conformance.checking.task import Task
from conformance.checking.verdict import CheckConfig
from conformance.devices import device_named
from conformance.spec.precision import Precision
from conformance.spec.profiles import Limits

from .support import ROOT, failed_checks

pytestmark = pytest.mark.quick


def checked(kernel, dtype="fp16"):
    config = CheckConfig(Precision.named(dtype), Limits(skip_profiles=["million", "search"]))
    return check_kernel(kernel, Task(mse_loss.OP, config), device_named("cpu"))


def sound(input, target, reduction):
    return F.mse_loss(input.float(), target.float(), reduction=reduction)


def test_a_live_callable_gets_a_verdict_and_a_workaround():
    assert checked(sound).status == "pass"
    verdict = checked(lambda input, target, reduction: reduce((input - target).square().float(), reduction))
    failure = verdict.checks["forward"].failures[0]
    assert (failure.kind, failure.profile, failure.got, verdict.workaround.name) == ("not_finite", "far", "inf", "fp32")


def state():
    generators = torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()
    return [each.read() for each in torch_state.EVERYTHING], torch.is_inference_mode_enabled(), generators


@contextlib.contextmanager
def changed(change):
    with torch_state.borrowed_state([], pinned=()):
        change()
        yield


@pytest.mark.parametrize(
    "surroundings",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu", torch.float16),
        lambda: torch.device("meta"),
        lambda: changed(lambda: torch.set_default_device("meta")),
        lambda: changed(lambda: torch.set_default_dtype(torch.float64)),
        lambda: changed(lambda: torch.set_num_threads(2)),
        lambda: changed(lambda: torch.set_float32_matmul_precision("medium")),
        lambda: changed(lambda: setattr(torch.backends, "fp32_precision", "tf32")),
        lambda: changed(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")),
        lambda: changed(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)),
    ],
)
def test_the_kernel_runs_in_a_pinned_state_and_the_callers_comes_back(surroundings):
    def unruly(input, target, reduction):
        assert (torch.get_num_threads(), torch.ones(1).dtype, torch.ones(1).is_cpu) == (1, torch.float32, True)
        assert not (torch.backends.cuda.matmul.allow_tf32)
        assert not (torch.backends.cudnn.allow_tf32)
        assert not (torch.backends.cuda.matmul.allow_fp16_accumulation)
        assert not (torch.is_autocast_enabled("cpu"))
        return sound(input, target, reduction)

    outside = state()
    with surroundings():
        before = state()
        assert failed_checks(checked(unruly)) == set()
        assert state() == before
    assert state() == outside


def test_it_needs_no_matrix_worker_or_pytest():
    loaded = "{'yaml', 'pytest', 'conformance.matrix', 'conformance.isolation'} & set(sys.modules)"
    code = f"import sys, conformance.checking.engine; sys.exit(str({loaded}) if {loaded} else 0)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0
