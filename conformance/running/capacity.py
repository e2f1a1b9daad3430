"""How many cells may run at once, and how many groups may stay warm, without exhausting a device."""

import os

from conformance import memory
from conformance.running.plan import Plan
from conformance.spec.axes import processes

_MOST_DEFAULT_WORKERS = 8
_MOST_WARM_GROUPS = 4


def warm_groups(plan: Plan) -> int:
    """Two are enough for cells that alternate between two world sizes."""
    return min([_MOST_WARM_GROUPS, *(min(2, groups) for groups in _groups_that_fit(plan))])


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def workers(plan: Plan, asked_for: int | None) -> int:
    in_memory = memory.most_ranks() // max(cell.world_size for cell in plan.cells)
    on_devices = [groups // warm_groups(plan) for groups in _groups_that_fit(plan)]
    wanted = min(cores(), _MOST_DEFAULT_WORKERS) if asked_for is None else asked_for
    return min(wanted, len(plan.cells), in_memory, *on_devices)


def _groups_that_fit(plan: Plan) -> list[int]:
    largest: dict[str, int] = {}
    for cell in (cell for cell in plan.cells if cell.device in plan.rooms):
        largest[cell.device] = max(largest.get(cell.device, 1), processes(cell.device, cell.world_size))
    return [max(1, plan.rooms[device] // size) for device, size in largest.items()]
