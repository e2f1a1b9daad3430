"""Results as one self-contained HTML page."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from conformance.report import diagnosis, grid, terminal
from conformance.results.files import write_atomically
from conformance.results.model import PART_LIMIT, WHOLE_LIMIT, CellResult, Measurement, Results, times


@dataclass(frozen=True)
class DtypeRow:
    role: str
    tensor: str
    dtypes: list[str]
    stock: str | None  # set where stock PyTorch returned another


def write_page(runs: Sequence[Results], path: Path) -> None:
    templates = Environment(
        loader=PackageLoader("conformance.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("index.html").render(
        runs=runs,
        grid=grid,
        diagnosis=diagnosis,
        terminal=terminal,
        dtype_rows=_dtype_rows,
        error_table=_error_table,
        times=times,
        limits=(WHOLE_LIMIT, PART_LIMIT),
    )
    write_atomically(path, page)


def _dtype_rows(cell: CellResult) -> list[DtypeRow]:
    rows: dict[tuple[str, str], DtypeRow] = {}
    for role in ("inputs", "outputs", "gradients"):
        for profile in cell.profiles.values():
            for tensor, dtype in getattr(profile.dtypes, role).items():
                stock = profile.dtypes.stock_outputs.get(tensor, dtype) if role == "outputs" else dtype
                row = rows.setdefault((role, tensor), DtypeRow(role, tensor, [], None if stock == dtype else stock))
                if dtype not in row.dtypes:
                    row.dtypes.append(dtype)
    return list(rows.values())


def _error_table(cell: CellResult) -> dict[str, dict[str, Measurement]]:
    """Tensor, then profile."""
    table: dict[str, dict[str, Measurement]] = {}
    for check, suffix in (("forward", ""), ("backward", ".grad"), ("ranks", ".grad, reduced")):
        for each in cell.checks[check].measurements if check in cell.checks else ():
            table.setdefault(each.tensor + suffix, {})[each.profile] = each
    return table
