"""Everything that is decided before the first cell runs, and every error that can be found by then."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conformance.errors import UsageError
from conformance.matrix import expand
from conformance.matrix.cell import Cell, Kernel, OpSummary, Source
from conformance.matrix.known_issues import KnownIssue, check_names
from conformance.matrix.load import Matrix
from conformance.matrix.schema import Selector
from conformance.results.model import Environment, Shard, Status
from conformance.workers import memory
from conformance.workers.group import Group
from conformance.workers.launcher import Env, Launcher
from conformance.workers.messages import Ask

DEFAULT_TIMEOUT = 300.0


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    timeout: float = DEFAULT_TIMEOUT
    isolate: bool = True
    advise: bool = True  # look for workarounds, and write repro scripts
    out: Path | None = None  # the folder that repro scripts go under


@dataclass(frozen=True)
class Plan:
    cells: list[Cell]
    settled: dict[Cell, tuple[Status, str]]  # the cells that will not run, and why
    ops: dict[str, Source]
    kernels: dict[tuple[str, str], Kernel]
    known_issues: list[KnownIssue]
    environment: Environment
    settings: Settings
    scratch: Path
    servers: dict[Env, str]
    matrix_digest: str
    installation: str  # a digest
    shard: Shard | None = None

    def kernel_of(self, cell: Cell) -> Kernel:
        return self.kernels[cell.op, cell.kernel]


def make_plan(matrix: Matrix, filters: Selector, settings: Settings, launcher: Launcher) -> Plan:
    kernels = {(kernel.op, kernel.name): kernel for kernel in expand.select_kernels(matrix, filters)}
    *_, world_sizes = axes = expand.select_axes(matrix, filters)
    expand.refuse_too_many(matrix, len(kernels), axes)
    if (largest := max(world_sizes)) > memory.most_ranks():
        room = f"{memory.total() / 2**30:.0f} GiB of memory hold at most {memory.most_ranks()}"
        raise UsageError(f"world size {largest} is more ranks than this machine can hold: its {room}")

    def ask(env: Env, place: str, question: str, *arguments: object) -> Any:
        return _ask(launcher, env, place, Ask(question, arguments), max(settings.timeout, DEFAULT_TIMEOUT))

    ops: dict[str, OpSummary] = {
        op: ask((), matrix.ops[op].place, "summarise_op", matrix.ops[op])
        for op in dict.fromkeys(op for op, _ in kernels)
    }
    cells = expand.expand(matrix, filters, ops)
    for issue in matrix.known_issues:
        check_names(issue, ops)
    for kernel in kernels.values():
        expand.check_supports(kernel, ops[kernel.op])

    no_device = {
        (env, device): ask(env, f"device {device}", "device_absences", device, world_sizes)
        for env, device in dict.fromkeys((kernels[cell.op, cell.kernel].env, cell.device) for cell in cells)
    }
    no_kernel: dict[tuple[str, str], str | None] = {}
    settled: dict[Cell, tuple[Status, str]] = {}
    for cell in cells:
        kernel = kernels[key := (cell.op, cell.kernel)]
        ruled_out = expand.ruled_out_axes(cell, kernel)
        absence = no_device[kernel.env, cell.device][cell.world_size]
        if absence and "device" not in ruled_out:
            settled[cell] = "not_run", absence
        elif ruled_out:
            settled[cell] = "unsupported", f"its supports rules out {ruled_out[0]} {getattr(cell, ruled_out[0])}"
        elif set(ops[cell.op].profiles) <= set(kernel.supports.skip_profiles):
            settled[cell] = "unsupported", "its supports skips every profile"
        else:
            # Asked last: a kernel for a device that is absent often cannot even be imported.
            if key not in no_kernel:
                place = (kernel.source or matrix.ops[cell.op]).place
                no_kernel[key] = ask(kernel.env, place, "kernel_absence", kernel, matrix.ops[cell.op])
            if absence := no_kernel[key]:
                settled[cell] = "not_run", absence

    packages = [name for issue in matrix.known_issues for name in issue.packages]
    packages += [name for kernel in kernels.values() for name in kernel.requires]
    environment = ask((), "environment", "describe_environment", sorted(set(packages)))
    issues = [issue for issue in matrix.known_issues if issue.holds_in(environment)]
    return Plan(
        cells=cells,
        settled=settled,
        ops=matrix.ops,
        kernels=kernels,
        known_issues=issues,
        environment=environment,
        settings=settings,
        scratch=launcher.scratch,
        servers=launcher.addresses,
        matrix_digest=matrix.digest,
        installation=ask((), "environment", "installation"),
    )


def _ask(launcher: Launcher, env: Env, place: str, question: Ask, timeout: float) -> Any:
    """In a worker of its own, since importing a user's module can do anything."""
    with contextlib.closing(Group(launcher.address(env), launcher.scratch, "cpu", 1)) as group:
        outcome = group.request(question, timeout, timeout)
    if (mishap := outcome.mishap) is None:
        return outcome.answer
    raise UsageError(
        mishap.message if mishap.bad_input else f"{place}: while loading it, {mishap.message}\n{mishap.detail}"
    )
