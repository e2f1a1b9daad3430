"""The ways in which people train, and the cells that a model meets in each."""

from collections.abc import Set

from conformance.report.table import Entry, Table
from conformance.results.model import CellResult, OpNotes
from conformance.spec.precision import NAMED

RECIPES = {
    "autocast-bf16": "fp32 weights under bf16 autocast",
    "autocast-fp16": "fp32 weights under fp16 autocast",
    "bf16": "everything in bf16",
    "fp16": "everything in fp16",
    "bf16-fp32-norms": "bf16, with some weights in fp32",
    "fp16-fp32-norms": "fp16, with some weights in fp32",
    "fp32": "everything in fp32",
}


def recipes_of(cell: CellResult, op: OpNotes | None) -> list[str]:
    """Under autocast an op gets half inputs from the layers before it, and only its own weights are sure to be fp32."""
    sides = dict(zip("AB", [*cell.dtype.split("+")] * 2, strict=False))
    found = []
    for name in RECIPES:
        recipe = NAMED[name]
        met = {recipe.inputs.name, (recipe.autocast or recipe.inputs).name}
        weights = {recipe.weights.name, *["fp32"] * recipe.fp32_norms}
        allowed = {"A": met, "B": met | weights} | ({op.weights: weights} if op and op.weights else {})
        has_mode = cell.autocast == (recipe.autocast.name if recipe.autocast else "off")
        found += [name] * (has_mode and all(dtype in allowed[side] for side, dtype in sides.items()))
    return found


def recipes_meeting(table: Table, entry: Entry, checks: Set[str]) -> list[str]:
    """A fault that shows in plain fp32 needs no half dtype, so a recipe meets it unless its own cells say otherwise."""
    if (entry.cell.dtype, entry.cell.autocast) != ("fp32", "off"):
        return []
    row = (other.cell for other in table.row_with(entry))
    telling = (cell for cell in row if cell.status in ("pass", "unsupported") or checks & cell.checks.keys())
    told = {name for cell in telling for name in recipes_of(cell, table.ops.get(cell.op))}
    return [name for name in RECIPES if name not in told]
