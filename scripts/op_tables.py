"""Rewrite the tables in docs/ops.md from the built-in ops: python scripts/op_tables.py"""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from conformance import cases
from conformance.loading import import_source, load_kernel, load_op
from conformance.matrix.load import op_source
from conformance.oracle.problem import has_b_operand, side
from conformance.report.escape import markdown_table
from conformance.spec.op import BENCH_SIZES
from conformance.starter.interface import Interface

PAGE = Path(__file__).parents[1] / "docs/ops.md"
HEADERS = {
    "calls": ["Op", "Is", "Function", "Class", "B tensors"],
    "names": ["Op", "Sizes", "Options", "Profiles"],
    "ranges": ["Op", "Longest"],
    "checks": ["Op", "Check", "Holds when"],
    "policies": ["Op", "cpu", "cuda", "xla", "mps"],
    "bench": ["Op", *map(str.capitalize, BENCH_SIZES)],
}


def code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def rows_by_table() -> dict[str, list[list[str]]]:
    rows = defaultdict(list)
    for name in cases.op_names():
        _, source = op_source(name, Path.cwd(), name)
        op, label = load_op(source), code([name])
        interface = Interface(op, load_kernel(None, op) if op.stock else None)
        summary = (inspect.getdoc(import_source(source)) or "").partition("\n\n")[0].replace("\n", " ")
        function = code([interface.function.in_brief()]) if op.call_function else ""
        constructor = code([interface.constructor.in_brief()]) if op.build_module else ""
        in_b = [
            (key, each.role) for operands in interface.operands for key, each in operands.items() if side(each) == "B"
        ]
        b_tensors = dict.fromkeys(f"{role}s" if role in ("parameter", "buffer") else f"`{key}`" for key, role in in_b)
        rows["calls"].append([label, summary, function, constructor, ", ".join(b_tensors) * has_b_operand(op)])
        rows["names"].append([label, code(op.sizes), code(op.options), ", ".join(each.name for each in op.profiles)])
        longest = (f"`{size}` {each[1]:,}" for size, each in (op.size_ranges or {}).items())
        rows["ranges"].append([label, ", ".join(longest)])
        rows["checks"] += [[label, code([check]), inspect.getdoc(judge) or ""] for check, judge in op.checks.items()]
        rows["policies"].append([label, *(op.dtypes.policy_on(each) for each in HEADERS["policies"][1:])])
        sizes = (op.bench_sizes.get(size, {}) for size in BENCH_SIZES)
        rows["bench"].append([label, *(", ".join(f"{key} {value}" for key, value in each.items()) for each in sizes)])
    return rows


def rewritten(page: str) -> str:
    """Each table follows a comment that names it."""
    for name, rows in rows_by_table().items():
        marker = f"<!-- generated: {name} -->\n\n"
        old = re.search(re.escape(marker) + r"(\|.*\n)*", page)
        assert old is not None, f"{PAGE.name} has no place for the table {name}"
        page = page.replace(old[0], f"{marker}{markdown_table(rows, HEADERS[name])}\n")
    return page


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
