"""The sweep's view: a row for each of PyTorch's operators, and a further one where a version differs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from textwrap import shorten

from conformance.report.diagnosis import explain
from conformance.report.escape import markdown, markdown_table
from conformance.report.gravity import Gravity
from conformance.report.table import Edition, Entry, Table
from conformance.results.model import Results
from conformance.results.record import count, times

# Half inputs are enough under autocast: an operator that it lowers makes them of fp32 ones, and no other is affected.
COLUMNS = (("fp16", "off"), ("bf16", "off"), ("fp16", "fp16"), ("bf16", "bf16"))
HEADINGS = [dtype if mode == "off" else f"{mode} autocast" for dtype, mode in COLUMNS]
_POLICIES = {"input": "left alone", "lower": "lowered", "fp32": "run in fp32", "promote": "promoted", None: ""}


@dataclass(eq=False)
class OperatorRow:
    editions: list[Edition]  # those in which it is the same, the newest last
    cells: dict[tuple[str, str], Entry]  # of the newest
    is_changed: bool = False  # another row has the same operator

    @property
    def op(self) -> str:
        return next(iter(self.cells.values())).cell.op

    @property
    def versions(self) -> list[str]:
        return [edition.torch for edition in self.editions]

    @property
    def signs(self) -> list[str]:
        return [self.cells[column].sign.removesuffix("▲") if column in self.cells else "" for column in COLUMNS]

    @property
    def policy(self) -> str:
        return " or ".join(filter(None, dict.fromkeys(_POLICIES[each.cell.policy] for each in self.cells.values())))

    @cached_property
    def gravity(self) -> Gravity | None:
        sightings = [(entry.cell, *each) for entry in self.cells.values() for each in entry.cell.failures()]
        return Gravity.of(sightings) if sightings else None

    @property
    def remark(self) -> str:
        cells = [entry.cell for entry in self.cells.values()]
        if failing := [cell for cell in cells if cell.failing]:
            known = dict.fromkeys(failure.known for cell in failing for _, failure in cell.failures())
            check, _ = failing[0].failure_to_show()
            seen = explain(failing[0], check, failing[0].checks[check].failures)[0]
            return " ".join(each or f"{seen}." for each in known)
        return shorten(next((cell.reason for cell in cells if cell.reason), ""), 200, placeholder="…")

    def accuracy(self, check: str) -> str:
        """The worst of its tensors and settings."""
        checks = (entry.cell.checks[check] for entry in self.cells.values() if check in entry.cell.checks)
        ratios = [each.whole for found in checks for each in found.measurements]
        return "" if not ratios else "not finite" if None in ratios else times(max(each or 0 for each in ratios))


def rows_of(table: Table) -> list[OperatorRow]:
    """The worst first, and then by name."""
    cells: dict[tuple[str, Edition], dict[tuple[str, str], Entry]] = defaultdict(dict)
    for entry in table.swept:
        cells[entry.cell.op, entry.edition][entry.cell.dtype, entry.cell.autocast] = entry
    by_op: dict[str, list[OperatorRow]] = defaultdict(list)
    for (op, edition), own in cells.items():
        row, rows = OperatorRow([edition], own), by_op[op]
        if rows and (rows[-1].signs, rows[-1].policy) == (row.signs, row.policy):
            row.editions[:0] = rows.pop().editions
        rows.append(row)

    def order(rows: list[OperatorRow]) -> tuple[object, ...]:
        gravities = [row.gravity.order for row in rows if row.gravity]
        return not gravities, min(gravities, default=()), rows[0].op

    for rows in by_op.values():
        for row in rows:
            row.is_changed = len(rows) > 1
    return [row for rows in sorted(by_op.values(), key=order) for row in rows]


def summaries(rows: list[OperatorRow]) -> Iterator[str]:
    """A sentence for each version."""
    for edition in dict.fromkeys(
        edition for row in sorted(rows, key=lambda r: -len(r.editions)) for edition in row.editions
    ):
        kinds = Counter(_kind(row) for row in rows if edition in row.editions)
        judged = count(kinds.total() - kinds["not_run"], "operator")
        yield (
            f"On torch {edition.torch}, {judged} got a verdict: {kinds['pass']} passed wherever run, {kinds['fail']}"
            f" failed somewhere, and {kinds['unsupported']} refused half precision. Not judged: {kinds['not_run']}."
        )


def _kind(row: OperatorRow) -> str:
    statuses = {"fail" if entry.cell.failing else entry.cell.status for entry in row.cells.values()}
    return next(each for each in ("fail", "pass", "unsupported", "not_run") if each in statuses)


def as_text(results: Results) -> Iterator[tuple[str, str]]:
    """Paragraphs, with their styles."""
    rows = rows_of(Table([results])) if any(cell.is_swept for cell in results.cells) else []
    for row in (row for row in rows if row.gravity):
        cells = {name: row.cells[at].cell for name, at in zip(HEADINGS, COLUMNS, strict=True) if at in row.cells}
        is_new = any(cell.unexpected for cell in cells.values())
        where = ", ".join(name for name, cell in cells.items() if cell.failing)
        where = " and ".join(where.rsplit(", ", 1))
        heading = f"{'FAIL' if is_new else 'known'} {row.op} in {where}: {row.gravity}"
        yield from ((heading, "bold red" if is_new else "yellow"), (f"  {row.remark}", ""))
    yield from ((sentence, "bold") for sentence in summaries(rows))


def as_markdown(table: Table) -> list[str]:
    if not (rows := rows_of(table)):
        return []
    shown = [
        [row.op, ", ".join(row.versions), *row.signs, row.policy, str(row.gravity or ""), row.remark]
        for row in rows
        if row.gravity or row.is_changed
    ]
    headers = ["Operator", "torch", *HEADINGS, "Autocast", "Severity", "Remark"]
    lead = " ".join([*summaries(rows), "These fail or have changed; the page has all."])
    return ["## Every operator", markdown(lead), markdown_table([list(map(markdown, row)) for row in shown], headers)]
