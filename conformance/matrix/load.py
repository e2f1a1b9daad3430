"""Reading a matrix, and checking every name that can be checked without importing anything."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from conformance import cases
from conformance.errors import UsageError, suggestion, unknown
from conformance.matrix.catalog import built_in_names, catalog, completed_entry
from conformance.matrix.document import Document, Location
from conformance.matrix.kernel import Kernel
from conformance.matrix.known_issues import KnownIssue, built_in_issues, read_known_issues
from conformance.matrix.schema import KernelEntry, MatrixFile, Supports
from conformance.spec.cell import STOCK, Source


@dataclass(frozen=True)
class Matrix:
    name: str
    file: MatrixFile
    ops: dict[str, Source]
    kernels: list[Kernel]
    known_issues: list[KnownIssue]
    built_in: bool = False

    @property
    def folder(self) -> str:
        return next(iter(self.ops.values())).folder

    @property
    def digest(self) -> str:
        """The same wherever the file lies, and however it is spelled. Known issues change no verdict."""
        kernels = [
            (k.name, k.op, k.source and k.source.target, k.env, k.supports, k.not_run, k.products) for k in self.kernels
        ]
        ops = {name: source.target for name, source in self.ops.items()}
        content = (self.file.model_dump(exclude={"known_issues", "ops", "kernels"}), ops, kernels)
        return hashlib.sha256(ascii(content).encode()).hexdigest()[:16]


def load_matrix(path: Path | None, *, known_issues_may_be_absent: bool = False) -> Matrix:
    """Read `path`; without one, ./matrix.yaml or else the built-in matrix."""
    if path is None:
        path = Path("matrix.yaml") if Path("matrix.yaml").exists() else cases.DEFAULT_MATRIX
    document = Document.read(path)
    file, folder = document.validate(MatrixFile, empty={}), path.absolute().parent
    ops = _ops(file, document, folder)
    kernels = _kernels(file, document, folder, ops)
    op_names = sorted({*ops, *cases.op_names()})
    kernel_names = sorted({*built_in_names(), *(kernel.name for kernel in kernels)})
    for index, rule in enumerate(file.exclude):
        if not rule.model_fields_set:
            raise document.error(("exclude", index), "this rule names no axis, so it would exclude every cell")
        _require_known(document, ("exclude", index, "op"), "op", rule.op, op_names)
        _require_known(document, ("exclude", index, "kernel"), "kernel", rule.kernel, kernel_names)
    # A user's kernel or op file may share its name with a built-in one, but not its known issues.
    own_ops = {name for name, source in ops.items() if not is_built_in(source)}
    wanted = {kernel.name for kernel in kernels if kernel.built_in}
    narrowed = (
        issue.without_ops(own_ops | {k.op for k in kernels if not k.built_in and k.name in issue.entry.kernel})
        for issue in built_in_issues(op_names)
        if wanted.intersection(issue.entry.kernel)
    )
    known_issues = [issue for issue in narrowed if issue.entry.op]
    if file.known_issues is not None and (folder / file.known_issues).is_file():
        known_issues += read_known_issues(path.parent / file.known_issues, op_names, built_in=False)
    elif file.known_issues is not None and not known_issues_may_be_absent:
        raise document.error(("known_issues",), f"there is no file {path.parent / file.known_issues}")
    built_in = path.read_bytes() == cases.DEFAULT_MATRIX.read_bytes()
    return Matrix(str(path), file, ops, kernels, known_issues, built_in)


def matrix_of_targets(op: str, targets: Sequence[str], supports: str | None, products: str | None = None) -> Matrix:
    """That of `conformance check OP TARGET...`. A kernel goes by its whole target where its own name is taken."""
    name, op_file = op_source(op, Path.cwd(), "OP")
    limits = Document.parse("--supports", supports or "").validate(Supports, empty={})
    names = {target: target.rpartition(":")[2] for target in targets}
    taken = Counter([STOCK, *names.values()])
    kernels = [
        Kernel(
            *(target if taken[own] > 1 else own, name, target_source(target, Path.cwd(), "TARGET"), (), ()),
            *(limits, "--supports"),
            products=products,
            is_a_candidate=len(names) > 1,
        )
        for target, own in names.items()
    ]
    return Matrix("the default matrix", MatrixFile(), {name: op_file}, kernels, [], built_in=True)


def _require_known(
    document: Document, location: Location, kind: str, names: Iterable[str] | None, valid: list[str]
) -> None:
    for name in names or ():
        if name not in valid:
            raise document.error(location, unknown(kind, name, valid))


def is_built_in(op: Source) -> bool:
    return op.target.rpartition(".")[0] == cases.__name__


def op_source(entry: str, folder: Path, place: str) -> tuple[str, Source]:
    if "." not in entry:
        name = entry.lower()
        if name not in cases.op_names() and (folder / f"{entry}.py").is_file():
            raise UsageError(f"{place}: {entry!r} is not a built-in op; for your own, write {entry}.py")
        if name not in cases.op_names():
            raise UsageError(f"{place}: {unknown('op', entry, cases.op_names())}")
        return name, Source(f"{cases.__name__}.{name}", str(folder), place)
    name = Path(entry).stem if entry.endswith(".py") else entry.rpartition(".")[2]
    return name, _existing(Source(entry, str(folder), place))


def target_source(target: str, folder: Path, place: str) -> Source:
    module, _, attribute = target.rpartition(":")
    if not module or not attribute or module.endswith(":"):
        raise UsageError(f"{place}: write the target {target!r} as file.py:name or package.module:name")
    return _existing(Source(target, str(folder), place))


def _existing(source: Source) -> Source:
    path = Path(source.folder, source.module)
    if source.module.endswith(".py") and not path.is_file():
        neighbours = [str(Path(source.module).with_name(other.name)) for other in path.parent.glob("*.py")]
        raise UsageError(f"{source.place}: there is no file {path}{suggestion(source.module, neighbours)}")
    return source


def _ops(file: MatrixFile, document: Document, folder: Path) -> dict[str, Source]:
    ops: dict[str, Source] = {}
    for index, entry in enumerate(file.ops or cases.op_names()):
        name, source = op_source(entry, folder, document.place(("ops", index)))
        if ops.setdefault(name, source).target != source.target:
            raise document.error(("ops", index), f"two ops are named {name!r}; an op takes its module's name")
    return ops


def _kernels(file: MatrixFile, document: Document, folder: Path, ops: dict[str, Source]) -> list[Kernel]:
    kernels: dict[tuple[str, str], Kernel] = {}
    for index, entry in enumerate(file.kernels or [KernelEntry(name=name) for name in built_in_names()]):
        at: Location = ("kernels", index)
        op_names = list(ops)
        if entry.op is not None:
            op_names = [entry.op if entry.op in ops else entry.op.lower()]
            if op_names[0] not in ops and op_names[0] in cases.op_names():
                raise document.error((*at, "op"), f"{entry.op!r} is not in 'ops', so this kernel would never run")
            _require_known(document, (*at, "op"), "op", op_names, sorted({*ops, *cases.op_names()}))
        if entry.target is None and entry.name not in built_in_names():
            hint = f"{unknown('built-in kernel', entry.name, built_in_names())}; your own needs 'op' and 'target'"
            raise document.error(at, "the key 'target' is missing" if entry.op else hint)
        completed = {op: full for op in op_names if (full := completed_entry(entry, ops[op]))}
        if not completed and file.kernels:
            own = ", ".join(str(each.op) for each in catalog() if each.name == entry.name)
            raise document.error(at, f"the built-in kernel {entry.name!r} has none of these ops; it has {own}")
        for op, full in completed.items():
            if (op, entry.name) in kernels:
                raise document.error(at, f"{op} already has a kernel named {entry.name!r}")
            place = document.place((*at, "target")) if entry.target else f"the built-in kernel {entry.name}"
            kernels[op, entry.name] = Kernel(
                name=entry.name,
                op=op,
                source=None if full.target is None else target_source(full.target, folder, place),
                requires=tuple(full.requires),
                env=tuple(sorted(full.env.items())),
                supports=full.supports,
                supports_place=document.place((*at, "supports")),
                install=full.install,
                not_run=tuple(full.not_run),
                products=full.products,
                built_in=entry.target is None,
                on_request=not file.kernels and entry.name not in built_in_names(slow_too=False),
            )
    return [kernel for op in ops for kernel in kernels.values() if kernel.op == op]
