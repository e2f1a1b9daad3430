"""Splitting a plan over several jobs."""

from dataclasses import replace

from conformance.results.model import Shard
from conformance.running.plan import Plan
from conformance.running.provenance import digest
from conformance.running.watcher import signature


def take_shard(plan: Plan, index: int, count: int) -> Plan:
    """The split depends on the matrix alone, and gives each shard its share of every device and world size."""
    dealt = sorted(plan.cells, key=lambda cell: (cell.device, cell.world_size))
    own = set(dealt[index - 1 :: count])
    sources = [*plan.ops.values(), *(kernel.source for kernel in plan.kernels.values())]
    code = [signature(f"{each.folder}/{each.module}") for each in sources if each and each.module.endswith(".py")]
    shard = Shard(index=index, count=count, matrix=digest(plan.matrix_digest, plan.settings.engines, plan.cells, code))
    return replace(plan, cells=[cell for cell in plan.cells if cell in own], shard=shard)
