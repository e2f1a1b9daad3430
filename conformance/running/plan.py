"""Everything that is decided before the first cell runs, and every error that can be found by then."""

from dataclasses import dataclass, replace
from pathlib import Path

from conformance import memory
from conformance.checking.verdict import CheckConfig
from conformance.errors import UsageError, unknown
from conformance.isolation.launcher import Env, Launcher
from conformance.matrix import expand
from conformance.matrix.kernel import Kernel, OpSummary
from conformance.matrix.known_issues import KnownIssue, check_names
from conformance.matrix.load import Matrix, is_built_in
from conformance.matrix.schema import Selector
from conformance.results.model import Environment, OpNotes, Shard, Verdict
from conformance.running.availability import Availability, Surveyor
from conformance.running.jobs import CellJob, Sizes
from conformance.running.provenance import digest
from conformance.spec.axes import processes
from conformance.spec.cell import Cell, Source

DEFAULT_TIMEOUT = 300.0


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    timeout: float = DEFAULT_TIMEOUT
    isolate: bool = True
    advise: bool = True  # look for workarounds, and write repro scripts
    out: Path | None = None  # the folder that repro scripts go under
    engines: tuple[str, ...] = ()
    sizes: tuple[Sizes, ...] = ()  # of further profiles
    quick: bool = False  # the everyday profiles alone
    effort: float = 1.0
    searches: bool = True


@dataclass(frozen=True)
class Plan:
    cells: list[Cell]
    settled: dict[Cell, Verdict]  # the cells that will not run, and why
    ops: dict[str, Source]
    kernels: dict[tuple[str, str], Kernel]
    known_issues: list[KnownIssue]
    environment: Environment
    settings: Settings
    scratch: Path
    servers: dict[Env, str]
    matrix_digest: str
    installation: dict[str, str]
    rooms: dict[str, int]  # how many processes fit on each device that sets a limit
    bench_sizes: dict[str, tuple[str, ...]]  # by op
    sharded_ops: frozenset[str]
    op_notes: dict[str, OpNotes]
    shard: Shard | None = None
    lone_ops: frozenset[str] = frozenset()  # all the kernels of each share a process

    @property
    def folder(self) -> Path:
        """The matrix's."""
        return Path(next(iter(self.ops.values())).folder)

    def job(self, cell: Cell) -> CellJob:
        kernel, settings = self.kernels[cell.op, cell.kernel], self.settings
        op, limits = self.ops[cell.op], kernel.limits_on(cell.device)
        # A user's op file may name any function as its stock kernel.
        may_share = kernel.built_in and is_built_in(op) and cell.op not in self.sharded_ops and cell.device != "xla"
        config = CheckConfig(
            replace(cell.precision, products=kernel.products),
            limits,
            settings.seed,
            settings.engines,
            kernel.built_in,
            effort=settings.effort,
            searches=settings.searches,
        )
        place = (kernel.tenant, cell.op not in self.lone_ops, may_share)
        return CellJob(cell, op, kernel.source, kernel.env, config, settings.sizes, settings.quick, *place)


def make_plan(matrix: Matrix, filters: Selector, settings: Settings, launcher: Launcher, machines: int = 1) -> Plan:
    kernels = {(kernel.op, kernel.name): kernel for kernel in expand.select_kernels(matrix, filters)}
    *_, world_sizes = axes = expand.select_axes(matrix, filters)
    expand.refuse_too_many(matrix, len(kernels), axes)
    if (largest := max(world_sizes)) > memory.most_ranks() * machines:
        room = f"{memory.total() / 2**30:.0f} GiB of memory hold at most {memory.most_ranks()}"
        raise UsageError(f"world size {largest} is more ranks than this machine can hold: its {room}")

    surveyor = Surveyor(launcher, max(settings.timeout, DEFAULT_TIMEOUT))
    ops: dict[str, OpSummary] = {
        op: surveyor.ask(matrix.ops[op].place, "summarise_op", matrix.ops[op])
        for op in dict.fromkeys(op for op, _ in kernels)
    }
    cells = expand.expand(matrix, filters, ops)
    if settings.quick:
        cells = expand.each_value_once(cells)
    for issue in matrix.known_issues:
        check_names(issue, ops)
    for kernel in kernels.values():
        expand.check_supports(kernel, ops[kernel.op])
        for name in {name for sizes in settings.sizes for name, _ in sizes} - set(ops[kernel.op].sizes):
            raise UsageError(f"--size: {unknown(f'{kernel.op} size', name, ops[kernel.op].sizes)}")

    available = Availability(surveyor, list(kernels.values()), matrix.ops, world_sizes)
    outcomes = {cell: available.settle(cell, kernels[cell.op, cell.kernel], ops[cell.op]) for cell in cells}
    engines = tuple(dict.fromkeys([*matrix.file.engines, *settings.engines]))
    if settings.engines and not any(processes(cell.device, cell.world_size) > 1 for cell in cells):
        raise UsageError(f"--engine {settings.engines[0]} needs a world size above 1, and none is selected")

    selected = {name for _, name in kernels}
    packages = [name for issue in matrix.known_issues if selected & set(issue.entry.kernel) for name in issue.packages]
    packages += [name for kernel in kernels.values() for name in kernel.requires]
    environment = surveyor.ask("environment", "describe_environment", sorted(set(packages)))
    issues = [issue for issue in matrix.known_issues if issue.holds_in(environment)]
    return Plan(
        cells=cells,
        settled={cell: outcome for cell, outcome in outcomes.items() if outcome},
        ops=matrix.ops,
        kernels=kernels,
        known_issues=issues,
        environment=environment,
        settings=replace(settings, engines=engines),
        scratch=launcher.scratch,
        servers=launcher.addresses,
        matrix_digest=digest(matrix.digest, settings.sizes) if settings.sizes else matrix.digest,
        installation=surveyor.ask("environment", "installation"),
        rooms=available.rooms,
        bench_sizes={name: op.bench_sizes for name, op in ops.items()},
        op_notes={name: op.notes for name, op in ops.items()},
        sharded_ops=frozenset(name for name, op in ops.items() if op.sharded),
    )
