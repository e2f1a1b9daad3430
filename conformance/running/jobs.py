"""What a run asks of its workers. `handlers` answers."""

import math
from dataclasses import dataclass

import yaml

from conformance.checking.verdict import CheckConfig
from conformance.isolation.group import GroupPlan
from conformance.isolation.launcher import Env
from conformance.isolation.messages import Request
from conformance.spec.axes import processes
from conformance.spec.cell import Cell, Source
from conformance.spec.profiles import Limits, spelled

Sizes = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class CellJob:
    cell: Cell
    op: Source
    kernel: Source | None  # None for stock PyTorch
    env: Env
    config: CheckConfig
    sizes: tuple[Sizes, ...] = ()  # of further profiles
    quick: bool = False
    tenant: object = None  # kernels share a process only if this is the same
    others_follow: bool = True  # kernels of the same op, in other processes
    may_share: bool = False  # its kernel is known neither to talk to other ranks nor to ask about autocast

    @property
    def flags(self) -> list[str]:
        """Those that make `conformance check` judge on the same terms."""
        config = self.config
        limits = {
            name: value
            for name, value in vars(config.limits).items()
            if value != getattr(Limits(), name) and value != []
        }
        return [
            f"--seed={config.seed}",
            *[f"--effort={config.effort:g}"] * (config.effort != 1),
            *[f"--supports={yaml.safe_dump(limits, default_flow_style=True, width=math.inf).strip()}"] * bool(limits),
            *[f"--products={config.precision.products}"] * bool(config.precision.products),
            *(f"--engine={name}" for name in config.engines if self.group.processes > 1),
            *(f"--size={spelled(dict(each))}" for each in self.sizes),
        ]

    @property
    def group(self) -> GroupPlan:
        return group_plan(self.env, self.cell.device, self.cell.world_size, self.tenant)


def group_plan(env: Env = (), device: str = "cpu", world_size: int = 1, tenant: object = None) -> GroupPlan:
    return GroupPlan(handler_request("join", device), env, processes(device, world_size), world_size, tenant)


def handler_request(name: str, *arguments: object) -> Request:
    return Request(f"conformance.running.handlers:{name}", arguments)
