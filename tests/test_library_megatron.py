"""megatron-core's known issues, shown without the suite. When one of these fails, the library may have been fixed."""

import importlib.util

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core")

PLAIN = """
    import os, torch, torch.distributed as dist, torch.nn.functional as F
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

    def main(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        parallel_state._TENSOR_MODEL_PARALLEL_GROUP = dist.group.WORLD
        whole, target = torch.tensor([[4.0, 3, -3, -4]]), torch.tensor([0])

        def shard():
            return whole.chunk(2, 1)[rank].clone().requires_grad_()

        # Megatron-LM#737: each rank smooths over its own classes, so the ranks disagree on the loss.
        losses = [torch.zeros(1), torch.zeros(1)]
        dist.all_gather(losses, vocab_parallel_cross_entropy(shard(), target, 0.1).detach())
        assert abs(losses[0] - losses[1]) > 0.5

        vocab_parallel_cross_entropy(given := shard().detach(), target)
        assert not given.equal(shard())
        dist.destroy_process_group()

    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""


def test_smoothing_is_local_and_the_logits_are_overwritten(project):
    done = project.script(project.write("plain.py", PLAIN))
    assert done.returncode == 0, done.stderr
