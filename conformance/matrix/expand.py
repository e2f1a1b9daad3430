"""From a matrix and the command line's filters to cells."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from conformance import cases
from conformance.errors import UsageError, unknown
from conformance.matrix.catalog import built_in_names
from conformance.matrix.kernel import Kernel, OpSummary
from conformance.matrix.load import Matrix
from conformance.matrix.schema import Selector
from conformance.spec import axes
from conformance.spec.cell import Cell
from conformance.spec.space import SEARCH

_MOST_CELLS = 1_000_000


def parse_filters(flags: Mapping[str, Sequence[str] | None]) -> Selector:
    """Read the values of --op, --dtype and the rest, each repeated or comma-separated."""
    chosen = {}
    for axis, given in flags.items():
        words = [word.strip() for value in given or () for word in value.split(",") if word.strip()]
        if given is not None and not words:
            raise UsageError(f"{_flag(axis)}: no value given")
        try:
            chosen[axis] = [axes.PARSERS.get(axis, str)(word) for word in words] or None
        except ValueError as error:
            raise UsageError(f"{_flag(axis)}: {error}") from None
    return Selector.model_validate(chosen)


def select_kernels(matrix: Matrix, filters: Selector) -> list[Kernel]:
    for axis, listed, valid in (
        ("op", list(matrix.ops), {*matrix.ops, *cases.op_names()}),
        ("kernel", sorted({k.name for k in matrix.kernels}), {*built_in_names(), *(k.name for k in matrix.kernels)}),
    ):
        for name in getattr(filters, axis) or ():
            if name not in valid:
                raise UsageError(f"{_flag(axis)}: {unknown(axis, name, sorted(valid))}")
            if name not in listed:
                raise _not_listed(matrix, axis, name, listed)
    return [
        kernel
        for kernel in matrix.kernels
        if kernel.op in (filters.op or [kernel.op])
        and (kernel.name in filters.kernel if filters.kernel else not kernel.on_request)
    ]


def select_axes(matrix: Matrix, filters: Selector) -> list[list[Any]]:
    """A filter narrows an axis that the user's file lists, and sets one that is left to the defaults."""
    selected = []
    for axis, key in axes.PLURALS.items():
        listed, wanted = getattr(matrix.file, key), getattr(filters, axis)
        if not matrix.built_in and key in matrix.file.model_fields_set:
            for value in wanted or ():
                if value not in listed:
                    raise _not_listed(matrix, axis, value, listed)
        selected.append(wanted or listed)
    return selected


def refuse_too_many(matrix: Matrix, kernels: int, axes: Sequence[Sequence[Any]]) -> None:
    sizes = [kernels, *map(len, axes)]
    if math.prod(sizes) > _MOST_CELLS:
        factors = " × ".join(f"{size:,}" for size in sizes)
        raise UsageError(
            f"{matrix.name}: kernels × dtypes × autocast × devices × world sizes is {factors} = "
            f"{math.prod(sizes):,} cells, and the most is {_MOST_CELLS:,}; shorten a list"
        )


def expand(matrix: Matrix, filters: Selector, ops: Mapping[str, OpSummary]) -> list[Cell]:
    kernels = [k for k in select_kernels(matrix, filters) if k.source or ops[k.op].has_stock]
    points = list(product(*select_axes(matrix, filters)))
    crossed = [Cell(kernel.op, kernel.name, *point) for kernel in kernels for point in points]
    possible = [cell for cell in crossed if ops[cell.op].mixed or not cell.precision.mixed]
    cells = [cell for cell in possible if not any(rule.selects(cell) for rule in matrix.file.exclude)]
    if cells:
        return cells
    if possible:
        cause = f"'exclude' in {matrix.name} removes every one"
    elif crossed:
        cause = f"{crossed[0].op} has no parameters, so it has no A+B cells; try --dtype {crossed[0].dtype[:4]}"
    else:
        pairs = ", ".join(
            f"{k.name} for {k.op}" for k in matrix.kernels if k.name in (filters.kernel or ()) or not k.built_in
        )
        cause = f"no kernel in {matrix.name} implements the selected ops" + (f" (it has {pairs})" if pairs else "")
    raise UsageError(f"no cell is selected: {cause}")


def each_value_once(cells: Sequence[Cell]) -> list[Cell]:
    """Every dtype in its first autocast mode, and every autocast mode in its first dtype."""
    firsts: dict[tuple[str, ...], Cell] = {}
    for cell in cells:
        for value in (("dtype", cell.dtype), ("autocast", cell.autocast)):
            firsts.setdefault((cell.op, cell.kernel, cell.device, *value), cell)
    return list(dict.fromkeys(firsts.values()))


def check_supports(kernel: Kernel, op: OpSummary) -> None:
    supports, profiles = kernel.supports, [*op.profiles, *op.dropped, SEARCH]
    for kind, names, valid in (
        ("option", supports.options, op.options),
        ("size", supports.sizes, op.sizes),
        ("profile", supports.skip_profiles, profiles),
        *(("profile", names, profiles) for names in supports.skip_profiles_on.values()),
        ("check", supports.skip_checks, [check for check in op.checks if check != "runs"]),
    ):
        for name in names:
            if name not in valid:
                raise UsageError(f"{kernel.supports_place}: {unknown(f'{kernel.op} {kind}', name, valid)}")


def ruled_out(cell: Cell, kernel: Kernel, sm: int | None = None) -> dict[str, str]:
    """What the kernel's `supports` has against the cell, by axis. `sm` is its device's compute capability."""
    allowed = {axis: getattr(kernel.supports, key) for axis, key in axes.PLURALS.items()}
    found = {
        axis: f"{axis} {getattr(cell, axis)}"
        for axis, values in allowed.items()
        if values is not None and getattr(cell, axis) not in values
    }
    for rule in (rule for rule in kernel.supports.skip_cells if rule.selects(cell)):
        if rule.below_sm is None:
            found["cell"] = "this cell"
        elif sm is not None and sm < rule.below_sm:
            found["sm"] = f"this cell on sm{sm}, since it needs sm{rule.below_sm}"
    return found


def _flag(axis: str) -> str:
    return "--" + axis.replace("_", "-")


def _not_listed(matrix: Matrix, axis: str, value: object, listed: Sequence[object]) -> UsageError:
    return UsageError(f"{_flag(axis)} {value} selects no cell: {matrix.name} has only {', '.join(map(str, listed))}")
