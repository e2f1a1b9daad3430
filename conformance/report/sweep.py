"""The sweep's view: a row for each of PyTorch's operators, and a further one where a version differs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from textwrap import shorten

from conformance.report.details import worst_error
from conformance.report.diagnosis import explain
from conformance.report.escape import markdown, markdown_table
from conformance.report.gravity import Gravity
from conformance.report.table import Edition, Entry, Table, grouped
from conformance.results.model import CellResult, Results
from conformance.results.record import count, times

# Half inputs are enough under autocast: an operator that it lowers makes them of fp32 ones, and no other is affected.
COLUMNS = (("fp16", "off"), ("bf16", "off"), ("fp16", "fp16"), ("bf16", "bf16"))
HEADINGS = [dtype if mode == "off" else f"{mode} autocast" for dtype, mode in COLUMNS]
POLICIES = {"input": "left alone", "lower": "lowered", "fp32": "run in fp32", "promote": "promoted", None: ""}
MIXED_POLICY = "autocast"  # the topic in a cell's `leads` that stands for `policy` where its samples differ


@dataclass(eq=False)
class OperatorRow:
    editions: list[Edition]  # those in which it is the same, the newest last
    cells: dict[tuple[str, str], Entry]  # of the newest
    entries: list[Entry]  # of them all, the newest first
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
        return " or ".join(filter(None, dict.fromkeys(policy_of(each.cell) for each in self.cells.values())))

    @cached_property
    def gravity(self) -> Gravity | None:
        return _gravity(self.cells.values())

    @property
    def remark(self) -> str:
        cells = [entry.cell for entry in self.cells.values()]
        if failing := [cell for cell in cells if cell.failing]:
            known = dict.fromkeys(failure.known for cell in failing for _, failure in cell.failures())
            return " ".join(each or _seen(failing[0]) for each in known)
        return next(filter(None, map(_why_no_verdict, cells)), "")

    @property
    def by_version(self) -> dict[str, list[Entry]]:
        return grouped(reversed(self.entries), lambda entry: entry.edition.torch)

    @property
    def by_column(self) -> dict[tuple[str, str], list[Entry]]:
        return grouped(self.entries, lambda entry: (entry.cell.dtype, entry.cell.autocast))

    @property
    def remarks(self) -> dict[tuple[str, str], list[Entry]]:
        """How grave each cell's fault is and why, or why it has no verdict. The worst comes first."""
        gravities = {each: _gravity([each]) for each in self.entries}

        def order(entry: Entry) -> tuple[object, ...]:
            return (0, gravity.order) if (gravity := gravities[entry]) else (1,)

        def remark(entry: Entry) -> tuple[str, str]:
            causes = dict.fromkeys(failure.known or _seen(entry.cell) for _, failure in entry.cell.failures())
            return str(gravities[entry] or ""), " ".join(causes) or _why_no_verdict(entry.cell)

        return {words: own for words, own in grouped(sorted(self.entries, key=order), remark).items() if any(words)}


def _gravity(entries: Iterable[Entry]) -> Gravity | None:
    sightings = [(entry.cell, *each) for entry in entries for each in entry.cell.failures()]
    return Gravity.of(sightings) if sightings else None


def _seen(cell: CellResult) -> str:
    check, _ = cell.failure_to_show()
    return f"{explain(cell, check, cell.checks[check].failures)[0]}."


def _why_no_verdict(cell: CellResult) -> str:
    return shorten(cell.reason or "", 200, placeholder="…")


def accuracy(entry: Entry) -> str:
    """Its worst tensor's error, forward or backward, as a multiple of the rounding floor."""
    stopped = any(failure.fatal or failure.raised for _, failure in entry.cell.failures())
    if stopped or not (worst := worst_error(entry)):
        return ""
    return "not finite" if worst[1].whole is None else times(worst[1].whole)


def policy_of(cell: CellResult) -> str:
    return cell.leads.get(MIXED_POLICY) or POLICIES[cell.policy]


def rows_of(table: Table) -> list[OperatorRow]:
    """The worst first, and then by name."""
    cells: dict[tuple[str, Edition], dict[tuple[str, str], Entry]] = defaultdict(dict)
    for entry in table.swept:
        cells[entry.cell.op, entry.edition][entry.cell.dtype, entry.cell.autocast] = entry
    by_op: dict[str, list[OperatorRow]] = defaultdict(list)
    for (op, edition), own in cells.items():
        row, rows = OperatorRow([edition], own, [*own.values()]), by_op[op]
        if rows and (rows[-1].signs, rows[-1].policy) == (row.signs, row.policy):
            older = rows.pop()
            row.editions[:0] = older.editions
            row.entries += older.entries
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
    listed = [
        [row.op, ", ".join(row.versions), *row.signs, row.policy, str(row.gravity or ""), row.remark]
        for row in rows
        if row.gravity or row.is_changed
    ]
    headers = ["Operator", "torch", *HEADINGS, "Autocast", "Severity", "Remark"]
    lead = " ".join([*summaries(rows), "These fail or have changed; the page has all."])
    return ["## Every operator", markdown(lead), markdown_table([list(map(markdown, row)) for row in listed], headers)]
