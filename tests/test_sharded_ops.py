"""Ops whose ranks each hold a shard, as users run them."""

import pytest

from .support import failed_checks, messages, op_named

OP_FILE = """
    import torch
    from conformance import Op, Profile

    OP = Op(
        inputs=lambda p: {"x": torch.randn(p.rows, p.width * p.world_size + 1)},
        reference=lambda p, x: x - x.mean(-1, keepdim=True),
        call_function=lambda kernel, p, x: kernel(x),
        shards={"x": -1, "output": -1},
        sizes={"rows": 8, "width": 5},
        size_ranges={},
        profiles=[Profile("typical")],
    )
"""
KERNELS = """
    import torch
    import torch.distributed as dist

    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(ctx, part):
            dist.all_reduce(part := part.contiguous().clone())
            return part

        backward = forward

    def centred(x):
        count = Sum.apply(torch.tensor(float(x.shape[-1])))
        return (x - Sum.apply(x.float().sum(-1, keepdim=True)) / count).to(x.dtype)

    def as_if_even(x):
        return (x - Sum.apply(x.float().mean(-1, keepdim=True)) / dist.get_world_size()).to(x.dtype)
"""


@pytest.fixture
def centring(project):
    return str(project.write("centring.py", OP_FILE)), project.write("kernels.py", KERNELS)


@pytest.mark.parametrize("world_size", [1, 2, 3, 4])
def test_an_op_file_has_uneven_shards(lab, centring, world_size):
    op, kernels = centring
    sound, faulty = (lab.cell(op, f"{kernels}:{name}", world_size=world_size) for name in ("centred", "as_if_even"))
    assert sound.status == "pass", messages(sound)
    assert failed_checks(faulty) == (set() if world_size == 1 else {"forward", "backward"})


@pytest.mark.thorough
def test_a_repro_script_starts_its_ranks(project, centring):
    cell = ["--dtype=fp32", "--autocast=off", "--device=cpu", "--world-size=2"]
    assert project.run("check", "centring.py", "kernels.py:as_if_even", *cell).returncode == 1
    script = f"reports/latest/{project.results()['cells'][0]['repro']}"
    done = project.script(script)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    project.write("kernels.py", f"{KERNELS}\n    as_if_even = centred")
    assert (done := project.script(script)).returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("shards", "complaint"),
    [('{"y": -1}', "shards: 'y' is no operand or result"), ('{"x": 2}', "shards: x has no dimension 2")],
)
def test_a_wrong_shard_is_named(project, centring, shards, complaint):
    project.write("centring.py", OP_FILE.replace('{"x": -1, "output": -1}', shards))
    done = project.run("check", "centring.py", "kernels.py:centred")
    assert (done.returncode, complaint in done.stderr) == (2, True), done.stdout + done.stderr


PLAIN = """
    import os, sys, torch, torch.distributed as dist, torch.nn.functional as F
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh, parallel

    def main(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        mesh = init_device_mesh("cpu", (2,))
        for style, shape in (parallel.RowwiseParallel, (1, 4)), (parallel.ColwiseParallel, (4, 1)):
            layer = torch.nn.Linear(*shape[::-1], bias=False).bfloat16()
            layer.weight.data = torch.tensor([256, 1, -256, 0]).bfloat16().view(shape)  # they add up to 1
            x = torch.ones(1, min(2, shape[1])).bfloat16().requires_grad_()
            (y := parallel.parallelize_module(layer, mesh, style())(x)).sum().backward()
            assert (y if shape[0] == 1 else x.grad).item() == 0
        logits = distribute_tensor(torch.tensor([[8.0, 0]]).bfloat16().requires_grad_(), mesh, [Shard(1)])
        with parallel.loss_parallel():
            F.cross_entropy(logits, torch.tensor([0])).backward()
        target, other = logits.grad.full_tensor()[0]
        assert target == 0 < other
        dist.destroy_process_group()

    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""


def test_the_matrix_agrees_with_plain_dtensor_code(lab, project):
    done = project.script(project.write("plain.py", PLAIN))
    assert done.returncode == 0, done.stderr
    for op, symptom in {
        "row_parallel_linear": ("forward", "cancel_ranks"),
        "column_parallel_linear": ("backward", "cancel_ranks"),
        "vocab_parallel_cross_entropy": ("backward", "confident"),
    }.items():
        others = [each.name for each in op_named(op).profiles[1:] if each.name != symptom[1]]
        cell = lab.cell(op, op_named(op).stock, {"skip_profiles": others}, dtype="bf16", world_size=2)
        assert symptom in [(check, failure.profile) for check, failure in cell.failures()]
