"""Splitting a plan over several jobs."""

from dataclasses import replace
from pathlib import Path

from conformance.results.model import CellResult, Shard
from conformance.running.plan import Plan
from conformance.running.provenance import digest
from conformance.running.watcher import portable, signature


def take_shard(plan: Plan, index: int, count: int) -> Plan:
    """The split depends on the matrix alone, and gives each shard its share of every device and world size."""
    dealt = sorted(plan.cells, key=lambda cell: (cell.device, cell.world_size))
    own = set(dealt[index - 1 :: count])
    sources = [*plan.ops.values(), *(kernel.source for kernel in plan.kernels.values())]
    code = [signature(f"{each.folder}/{each.module}") for each in sources if each and each.module.endswith(".py")]
    shard = Shard(index=index, count=count, matrix=digest(plan.matrix_digest, plan.settings.engines, plan.cells, code))
    return replace(plan, cells=[cell for cell in plan.cells if cell in own], shard=shard)


def with_code_of(result: CellResult, shard: Shard, folder: Path) -> Shard:
    """Only running a kernel shows all that it imports."""
    owner = f"{result.op} kernel {result.kernel}"
    code = dict(shard.code.get(owner, {}))
    for name, content in sorted(portable(result.sources, [folder.resolve(), Path.cwd()])):
        code[name] = sorted({*code.get(name, ()), content})
    return shard.model_copy(update={"code": shard.code | {owner: code}})
