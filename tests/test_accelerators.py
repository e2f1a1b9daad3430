"""What can be shown of the CUDA path without a GPU. Those marked `needs_cuda` show the rest, where there is one."""

import functools
import os
import runpy
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch

from conformance.cases import layer_norm
from conformance.checking.checks import placement
from conformance.checking.engine import Task, check_kernel
from conformance.checking.observation import DeviceLostError
from conformance.checking.verdict import Terms
from conformance.devices import device_named
from conformance.devices.cpu import Cpu
from conformance.matrix.load import single_kernel_matrix
from conformance.running import capacity
from conformance.spec import axes
from conformance.spec.cell import Seat
from conformance.spec.profiles import Limits

from .support import ROOT, failed_checks, messages

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
LIGHT = Limits(skip_checks=["strided", "frozen"], skip_profiles=["tall", "many_rows", "wide"])


class Pretender(Cpu):
    """The CPU, with a current stream and device that a kernel can read from the environment."""

    has_side_stream = has_neighbour = True

    def synchronize(self):
        if late := vars(torch).pop("queued_error", None):
            raise RuntimeError(late)

    def lasting_error(self):
        return vars(torch).pop("sticky_error", None)


@pytest.fixture
def pretend(project, monkeypatch):
    for name, check in (("on_a_busy_stream", "side_stream"), ("on_the_next_device", "other_device")):
        monkeypatch.setattr(placement, name, functools.partial(mock.patch.dict, os.environ, ELSEWHERE=check))

    def judge(body):
        kernel = runpy.run_path(project.norm(body).rpartition(":")[0])["norm"]
        return check_kernel(kernel, Task(layer_norm.OP, Terms(limits=LIGHT)), Pretender("cpu", Seat()), advise=False)

    return judge


@pytest.mark.parametrize("check", ["side_stream", "other_device"])
@pytest.mark.parametrize("fault", ["y = y * here()", "y.requires_grad and y.register_hook(lambda g: g * here())"])
def test_a_kernel_that_is_wrong_elsewhere_fails_that_check_alone(pretend, check, fault):
    result = pretend(f"here = lambda: os.environ.get('ELSEWHERE') != {check!r}\n{fault}")
    assert failed_checks(result) == {check}, messages(result)
    assert {"side_stream", "other_device"} <= set(result.checks)


def test_an_error_that_arrives_late_is_charged_to_the_call_that_queued_it(pretend):
    result = pretend("if x.shape == (13, 1031): torch.queued_error = 'illegal address'")
    assert [(f.profile, f.message) for _, f in result.failures()] == [
        ("odd", "forward raised RuntimeError: illegal address")
    ]


def test_a_sticky_error_ends_the_cell(pretend):
    with pytest.raises(DeviceLostError, match="device-side assert"):
        pretend("torch.sticky_error = 'device-side assert'; raise RuntimeError('launch failed')")


def test_a_lost_device_is_a_crash_and_the_next_cell_gets_a_new_worker(lab, project):
    body = """
        from conformance.devices.base import Device
        if x.dtype == torch.float16:
            Device.lasting_error = lambda self: "device-side assert"
        if Device.lasting_error(None):
            raise RuntimeError("launch failed")
    """
    lost, after = lab.cells("layer_norm", project.norm(body), dtype="fp16,bf16", autocast="off", world_size=1)
    assert (lost.status, after.status) == ("crash", "pass")
    assert "left its device unusable (device-side assert)" in lost.reason


def test_the_fork_server_never_starts_cuda():
    code = """if True:
        import os, torch
        torch._C._cuda_init = torch._C._cuda_getDeviceCount = lambda: os._exit(1)
        from conformance.isolation.server import preload
        from conformance.running.launch import PRELOADED
        preload(PRELOADED)
    """
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0


@pytest.mark.parametrize(
    ("gpus", "seat", "note"),
    [
        (2, Seat(1, 2, 1, 2), "one device per rank, over nccl"),
        (1, Seat(1, 2, 1, 2), "ranks share a device, over gloo"),
        (1, Seat(1, 2, 0, 1, machines=2), "one device per rank, over nccl"),
    ],
)
def test_the_back_end_follows_the_number_of_gpus_and_is_recorded(monkeypatch, gpus, seat, note):
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.distributed, "is_backend_available", lambda name: True)
    assert device_named("cuda", seat).notes()[-1] == note


@pytest.mark.parametrize(("room", "workers", "warm"), [(100, 2, 2), (4, 1, 2), (3, 1, 1), (0, 1, 1)])
def test_workers_fit_the_devices_memory(lab, room, workers, warm):
    matrix = single_kernel_matrix("mse_loss", "torch.nn.functional:mse_loss", None)
    plan = replace(lab.plan(matrix, device="cpu"), rooms={"cpu": room})
    assert (capacity.workers(plan, 2), capacity.warm_groups(plan)) == (workers, warm)


def test_an_out_of_tree_device_is_known_by_its_package(project, monkeypatch):
    monkeypatch.syspath_prepend(project.write("torch_abacus.py", "raise OSError('no driver')").parent)
    assert device_named(axes.device("Abacus")).absence(1) == "abacus does not work: no driver"


@needs_cuda
@pytest.mark.parametrize("on_the_default_stream", [False, True])
def test_side_stream_on_a_gpu(lab, project, on_the_default_stream):
    body = f"""
        if {on_the_default_stream}:
            with torch.cuda.stream(torch.cuda.default_stream()):
                y = torch.nn.functional.layer_norm(x, shape, weight, bias, eps)
    """
    result = lab.cell("layer_norm", project.norm(body), device="cuda")
    assert failed_checks(result) == ({"side_stream"} if on_the_default_stream else set())
