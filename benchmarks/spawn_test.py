"""The hand-written test that a two-rank cell is compared with."""

import os
import sys
import tempfile
import time

import torch
from torch.nn.parallel import DistributedDataParallel


def worker(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = DistributedDataParallel(torch.nn.Linear(96, 40))
    model(torch.full((37, 96), float(rank))).sum().backward()
    assert model.module.weight.grad.eq(37 / 2).all()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        torch.multiprocessing.spawn(worker, (folder,), nprocs=2)
        print(time.perf_counter() - started)
