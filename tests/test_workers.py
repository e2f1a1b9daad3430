"""Real processes: ranks, crashes, hangs, and cleaning up."""

import contextlib
import json
import os
import signal
from pathlib import Path

import psutil
import pytest

from conformance import memory
from conformance.checking import checks
from conformance.matrix.load import matrix_of_targets
from conformance.results.files import cell_line
from conformance.running.runner import Runner

from .support import ONLY_ONE, failed_checks, messages, running, wait_until

QUICK = {"skip_profiles": ["tall", "many_rows", "wide"]}


def test_a_kernel_asks_for_cuda_as_it_would_in_the_users_process(lab, project):
    name = "PYTORCH_NVML_BASED_CUDA_CHECK"
    target = project.norm(f"assert os.environ.get({name!r}) == {os.environ.get(name)!r}")
    assert lab.cell("layer_norm", target, ONLY_ONE).status == "pass"


def test_ranks_are_real_processes_with_their_own_data(lab, project):
    log = project.folder / "calls"
    body = f"""
        dist = torch.distributed
        if x.shape == (13, 1031):
            with open({str(log)!r}, "a") as log:
                sums = x.sum().item(), weight.sum().item()
                print(os.getpid(), rank, dist.get_world_size(), dist.get_backend(), *sums, file=log)
    """
    result = lab.cell("layer_norm", project.norm(body), QUICK, world_size=3)
    pids, ranks, sizes, backends, inputs, weights = map(
        set, zip(*map(str.split, log.read_text().splitlines()), strict=True)
    )
    assert (result.status, result.checks["ranks"].status) == ("pass", "pass")
    assert (len(pids), len(inputs), len(weights)) == (3, 3, 1)
    assert (ranks, sizes, backends) == ({"0", "1", "2"}, {"3"}, {"gloo"})


def test_a_kernel_that_is_wrong_off_rank_0_fails_ranks(lab, project):
    alone, paired = lab.cells("layer_norm", project.norm("y = y * (rank == 0)"), QUICK, dtype="fp32", autocast="off")
    assert alone.status == "pass"
    assert {"forward", "ranks"} <= failed_checks(paired)
    assert {failure.rank for _, failure in paired.failures()} == {1}


def test_a_gradient_that_goes_round_ddp_fails_ranks(lab, project):
    body = """
        if bias is not None and bias.requires_grad:
            y = torch.nn.functional.layer_norm(x, shape, weight, bias.detach(), eps)
            if y.requires_grad:
                y.register_hook(lambda g: setattr(bias, "grad", g.sum_to_size(shape)))
    """
    result = lab.cell("layer_norm", project.norm(body), QUICK, world_size=2)
    assert "ranks" in failed_checks(result)
    assert not {"forward", "backward"} & failed_checks(result)


@pytest.mark.parametrize(
    ("action", "world_size", "status", "said", "stack"),
    [
        ("os.abort()", 1, "crash", "was killed by SIGABRT, in forward", "kernels.py"),
        ("import ctypes; ctypes.string_at(0)", 1, "crash", "SIGSEGV", "kernels.py"),
        ("sys.exit(0)", 1, "crash", "exited with status 0", "kernels.py"),
        ("print('last words'); os._exit(7)", 2, "crash", "rank 1 exited with status 7", "last words"),
        ("time.sleep(600)", 1, "timeout", "still running after 3 s", "kernels.py"),
        ("torch.distributed.barrier()", 2, "timeout", "rank 1 was still running", "barrier"),
        ("raise ValueError('only here')", 2, "fail", "only here", "kernels.py"),
    ],
)
def test_a_dead_or_hung_rank_costs_its_cell_only(lab, project, action, world_size, status, said, stack):
    target = project.norm(f"if x.dtype == torch.float16 and rank == {world_size - 1}:\n    {action}")
    plan = lab.plan(
        matrix_of_targets("layer_norm", [target], json.dumps(ONLY_ONE)),
        autocast="off",
        dtype="fp32,fp16,bf16",
        device="cpu",
        world_size=world_size,
    )
    results = []
    with contextlib.closing(Runner(plan)) as runner:
        for cell in plan.cells:
            runner._pool._timeout = 3 if (status, cell.dtype) == ("timeout", "fp16") else 120  # short only for the hang
            results.append(runner.run(cell))
    assert [result.status for result in results] == ["pass", status, "pass"]
    assert said in messages(results[1])
    assert stack in results[1].checks["runs"].failures[-1].detail


def test_a_rank_that_raises_while_another_waits_is_the_one_blamed(lab, project):
    result = lab.cell(
        "layer_norm", project.norm("assert rank == 0, 'not me'\ntorch.distributed.barrier()"), world_size=2
    )
    assert result.status == "fail"
    assert "not me; that left rank 0 waiting" in messages(result)


def test_workers_stay_warm_and_global_state_does_not_leak(lab, project):
    log = project.folder / "pids"
    body = f"""
        assert torch.get_default_dtype() == torch.float32 and torch.get_num_threads() == 1
        open({str(log)!r}, "a").write(f"{{os.getpid()}}\\n")
        torch.set_default_dtype(torch.bfloat16)
        torch.set_num_threads(2)
    """
    supports = QUICK | {"skip_checks": [*list(checks.GENERAL)[4:], *checks.ACROSS_CALLS]}
    results = lab.cells("layer_norm", project.norm(body), supports, dtype="fp32,bf16", autocast="off", world_size=1)
    assert [result.status for result in results] == ["pass", "pass"]
    assert len(set(log.read_text().split())) == 1


@pytest.mark.parametrize(
    ("action", "status"),
    [
        ("print('x' * 5_000_000)", "pass"),
        ("return None", "fail"),
        ("return y[:1]", "fail"),
        ("torch.empty(2**60, dtype=torch.uint8)", "fail"),
        ("raise KeyboardInterrupt", "crash"),
        ("raise ValueError('\\udc80\\x00')", "fail"),
        ("os.chdir('/')", "pass"),
        ("torch.set_grad_enabled(False)", None),
        ("torch.autocast('cpu', torch.float16).__enter__()", None),
        ("kept.append(torch.inference_mode()); kept[-1].__enter__()", None),
        ("torch.use_deterministic_algorithms(True); torch.set_anomaly_enabled(True)", None),
        ("torch.set_default_device('meta')", None),
    ],
)
def test_an_unruly_kernel_affects_its_own_cell_only(lab, project, action, status):
    body = f"""
        if x.dtype == torch.float16:
            {action}
        else:
            assert os.getcwd() == {str(Path.cwd())!r}
            assert not (torch.is_autocast_enabled("cpu") or torch.is_inference_mode_enabled())
            assert not (torch.are_deterministic_algorithms_enabled() or torch.is_anomaly_enabled())
            assert (torch.get_autocast_dtype("cpu"), torch.empty(1).device.type) == (torch.bfloat16, "cpu")
    """
    target = project.norm(body, "kept = []")
    unruly, after = lab.cells("layer_norm", target, ONLY_ONE, autocast="off", dtype="fp16,bf16", world_size=1)
    assert unruly.status in ([status] if status else ["pass", "fail"])
    assert after.status == "pass", messages(after)
    assert json.loads(cell_line(unruly))["status"] == unruly.status


def test_a_worker_that_eats_the_memory_is_killed_first(monkeypatch):
    held = psutil.Process().memory_info().rss
    monkeypatch.setattr(memory, "total", lambda: held * 2)
    assert memory.worker_to_kill([os.getpid()]) is None
    monkeypatch.setattr(memory, "total", lambda: held)
    assert memory.worker_to_kill([os.getpid()]) == os.getpid()


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("how", "send"), [(signal.SIGKILL, os.kill), (signal.SIGINT, os.killpg)])
def test_no_process_outlives_a_run_that_is_killed(project, how, send, workers):
    started = project.folder / "started"
    body = f"""
        if x.dtype == torch.bfloat16:
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            open({str(started)!r}, "a").write("x")
            time.sleep(600)
    """
    filters = ["--dtype=fp32,bf16", "--autocast=off", "--device=cpu", "--world-size=2", f"-n{workers}"]

    def has_a_verdict():
        results = project.folder / "reports/latest/results.json"
        return results.exists() and '"status":"pass"' in results.read_text()

    # A shell's background job inherits SIGINT as ignored, which a terminal's foreground job does not.
    as_in_a_terminal = {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    target = project.norm(body, "import subprocess")
    with project.start("check", "layer_norm", target, *filters, **as_in_a_terminal) as run:
        wait_until(lambda: started.exists() and len(started.read_text()) == 2 and has_a_verdict())
        descendants = psutil.Process(run.pid).children(recursive=True)
        send(run.pid, how)
        _, stderr = run.communicate()
    assert len(descendants) >= 5 + 2 * (workers > 1)  # the server, two ranks, their two children, and those of xdist
    wait_until(lambda: not any(map(running, descendants)), 30)
    if how == signal.SIGINT:
        results = project.results()
        assert (run.returncode, results["complete"]) == (130, False)
        assert [cell["status"] for cell in results["cells"]] == ["pass", "not_run"]
        assert "Traceback" not in stderr
