"""What can be shown of the CUDA path without a GPU. Those marked `needs_cuda` show the rest, where there is one."""

import contextlib
import functools
import json
import os
import runpy
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch

from conformance import audit
from conformance.cases import layer_norm
from conformance.checking.checks import engines, placement
from conformance.checking.checks.ranks import under_ddp
from conformance.checking.engine import check_kernel
from conformance.checking.task import Task
from conformance.checking.verdict import CheckConfig
from conformance.devices import device_named
from conformance.devices.accelerator import Accelerator
from conformance.devices.cpu import Cpu
from conformance.isolation import launcher, pool
from conformance.isolation.group import Group, GroupPlan, Outcome, Site
from conformance.isolation.messages import Mishap, Request
from conformance.matrix.load import load_matrix, matrix_of_targets
from conformance.results.failure import Failure
from conformance.running import capacity, survey
from conformance.running.availability import Availability
from conformance.running.jobs import group_plan
from conformance.spec import axes
from conformance.spec.cell import Cell, Seat
from conformance.spec.profiles import Limits

from .support import ONLY_ONE, ROOT, failed_checks, messages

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
        return check_kernel(
            kernel, Task(layer_norm.OP, CheckConfig(limits=LIGHT)), Pretender("cpu", Seat()), advise=False
        )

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
    result = pretend(
        "if x.shape == (13, 1031): torch.sticky_error = 'device-side assert'; raise RuntimeError('failed')"
    )
    ((_, failure),) = result.failures()
    assert (result.status, failure.profile, "typical" in result.profiles) == ("crash", "odd", True)
    assert failure.message == "forward left its device unusable (device-side assert)"
    assert "input of shape [13, 1031]" in failure.detail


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
    matrix = matrix_of_targets("mse_loss", ["torch.nn.functional:mse_loss"], None)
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


def test_ranks_that_cannot_connect_are_not_the_kernels_fault(lab, project):
    """As with NCCL, joining works and the first collective does not."""
    sabotage = """
        import os, torch.distributed
        def all_reduce(tensor):
            if torch.distributed.get_world_size() == 3:
                os.abort()
            if torch.distributed.get_world_size() == 2:
                raise RuntimeError("NCCL error: unhandled system error")
        torch.distributed.all_reduce = all_reduce
    """
    env = {"PYTHONPATH": str(project.write("site/sitecustomize.py", sabotage).parent)}
    kernel = {"name": "mine", "op": "layer_norm", "target": project.norm(""), "env": env, "supports": ONLY_ONE}
    matrix = load_matrix(project.write("matrix.yaml", json.dumps({"kernels": kernel})))
    alone, *together = lab.run(matrix, dtype="fp32", autocast="off", world_size="1,2,3,4")
    assert [cell.status for cell in (alone, *together)] == ["pass", "not_run", "not_run", "not_run"]
    for cell, cause in zip(together, ("unhandled system error", "SIGABRT", "4 ones add up to 1"), strict=True):
        assert ("the first all_reduce over gloo" in cell.reason, cause in cell.reason) == (True, True), cell.reason


def test_a_group_that_hangs_as_it_starts_is_waited_for_once(monkeypatch):
    hung = Outcome(mishap=Mishap("timeout", Failure(kind="hang")), started=False)
    monkeypatch.setattr(pool, "Group", start := mock.Mock(return_value=mock.Mock(request=lambda *_: hung)))
    groups = pool.Pool(Site({}, ROOT), timeout=1, most_warm_groups=1)
    outcomes = [groups.request(group_plan(world_size=2, tenant=kernel), None) for kernel in "ab"]
    assert (outcomes, start.call_count) == ([hung, hung], 1)


@pytest.mark.parametrize("gpus", [[(7, 0)], [(7, 5)], [(8, 0)], [(9, 0), (7, 5)]])
def test_what_needs_sm80_is_unsupported_on_an_older_gpu(monkeypatch, gpus):
    monkeypatch.setattr(torch.cuda, "get_device_capability", gpus.__getitem__)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(Accelerator, "absence", lambda *_: None)
    monkeypatch.setattr(Accelerator, "most_processes", lambda _: None)
    matrix = load_matrix(ROOT / "matrix.yaml")
    kernels = {each.name: each for each in matrix.kernels if each.op == "attention"}
    op = survey.summarise_op(matrix.ops["attention"])

    def ask(place, question, *arguments, env=()):
        if question == "survey_device":
            return survey.survey_device(*arguments)
        return [None] * len(kernels) if question == "missing_packages" else None

    available = Availability(mock.Mock(ask=ask), list(kernels.values()), matrix.ops, [1, 2])
    for name, dtype, autocast, needs_sm80 in [
        *((name, "fp16", "off", True) for name in ("sdpa_flash", "sdpa_cudnn", "flash_attn")),
        ("sdpa_efficient", "fp32", "bf16", True),
        ("sdpa_efficient", "bf16", "off", True),
        ("sdpa_efficient", "bf16", "fp16", False),
        ("sdpa_math", "bf16", "off", False),
    ]:
        for ranks in (1, 2):
            verdict = available.settle(Cell("attention", name, dtype, autocast, "cuda", ranks), kernels[name], op)
            expected = ("unsupported", "sm") if needs_sm80 and min(gpus[:ranks]) < (8, 0) else None
            assert (verdict and (verdict.status, verdict.ruled_out)) == expected


@pytest.mark.parametrize("has_xccl", [False, True])
def test_bf16_compress_runs_with_xccl_alone(monkeypatch, has_xccl):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    monkeypatch.setattr(torch.distributed, "is_xccl_available", lambda: has_xccl)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    monkeypatch.setattr(engines, "judge_reduction", lambda *_: [])
    trial = mock.Mock()
    assert (engines.compressed("bf16", trial), trial.skip.called) == (([], False) if has_xccl else (None, True))


@pytest.mark.filterwarnings("error::FutureWarning")
def test_ddp_leaves_buffers_alone_through_no_deprecated_argument(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert not under_ddp(torch.nn.BatchNorm1d(2)).will_sync_module_buffers()
    finally:
        torch.distributed.destroy_process_group()


class OnTheHost(torch.Tensor):
    pass


class WithoutFp64(torch.overrides.TorchFunctionMode):
    """Like MPS, for every tensor that has not come from `.cpu()`."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.Tensor.cpu and not result.requires_grad:
            return result.as_subclass(OnTheHost)
        if type(result) is torch.Tensor and result.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return result


def test_an_audit_needs_no_fp64_on_the_device_or_says_that_it_does():
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8)), torch.randn(32, 8)
    model[2].bias.data += 1e5  # too large for sums of squares in fp32 to be trusted
    truth = audit(model, (x,))
    with WithoutFp64():
        assert audit(model, (x,)).modules == truth.modules
        with pytest.raises(ValueError, match="judged against fp64, which cpu lacks"):
            audit(model, (x,), recipe="fp32")


def test_where_forking_is_unsafe_a_worker_loads_torch_itself(project, monkeypatch):
    monkeypatch.setattr(launcher, "SPAWN", True)
    monkeypatch.syspath_prepend(project.folder)
    project.write("metal.py", "import os\nLOADER = os.getpid()\ndef own(): return LOADER == os.getpid()")
    with contextlib.closing(launcher.Launcher(["metal"])) as servers:
        site, plan = Site({(): servers.address()}, servers.scratch), GroupPlan(Request("os:getpid"))
        with contextlib.closing(Group(site, plan)) as group:
            assert group.request(Request("metal:own"), 60).answer is True
            assert "exited with status 3" in group.request(Request("sys:exit", (3,)), 60).mishap.failure.message
