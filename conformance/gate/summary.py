"""A comparison as people and CI systems read it: text, Markdown and JUnit XML."""

import json
from collections import defaultdict
from collections.abc import Iterator
from xml.etree import ElementTree

from conformance.gate.changes import HEADINGS, Change, Comparison
from conformance.report import escape
from conformance.results.record import count

_MOST_ROWS = 100  # under each heading: GitHub drops a summary of over 1 MiB
_LONGEST_DETAIL = 400


def verdict(comparison: Comparison) -> str:
    blocked = {change.cell.id for change in comparison.changes if change.blocks}
    if comparison.passes:
        return f"The gate passes: no regression in {count(sum(cell.ran for cell in comparison.new.cells), 'cell')}."
    return f"The gate fails: {count(len(blocked), 'cell')} changed for the worse." if blocked else "The gate fails."


def as_text(comparison: Comparison) -> Iterator[tuple[str, str]]:
    """Lines, with their styles."""
    for heading, changes in _sections(comparison):
        yield heading, "bold red" if changes[0].blocks else "bold green"
        yield from ((f"  {change.cell.id}  {_detail(change)}", "") for change in changes)
        yield "", ""
    yield from ((note, "yellow") for note in comparison.notes)
    yield from ((objection, "bold red") for objection in comparison.objections)
    if example := _example_entry(comparison):
        yield f"If a change is intended, approve it in a file given to --allow, as in:\n  {example}", "dim"
    yield verdict(comparison), "bold"


def as_markdown(comparison: Comparison) -> str:
    blocks = [f"## Mixed-precision conformance\n\n**{verdict(comparison)}**"]
    blocks += [f"> {escape.markdown(text)}" for text in (*comparison.objections, *comparison.notes)]
    for heading, changes in _sections(comparison):
        rows = [
            [escape.markdown(text[:_LONGEST_DETAIL]) for text in (change.cell.id, _detail(change), _remedy(change))]
            for change in changes[:_MOST_ROWS]
        ]
        headers = ["Cell", "Change", "Passes"][: 3 if any(row[2] for row in rows) else 2]
        blocks += [f"### {heading}", escape.markdown_table([row[: len(headers)] for row in rows], headers)]
        if changes[_MOST_ROWS:]:
            blocks.append(f"And {len(changes) - _MOST_ROWS:,} more, which the log lists.")
    return "\n\n".join(blocks) + "\n"


def as_junit(comparison: Comparison) -> bytes:
    """One test case for each cell, and one for NEW as a whole."""
    changes = defaultdict(list)
    for change in comparison.changes:
        changes[change.cell.id].append(change)
    suite = ElementTree.Element("testsuite", name="conformance gate", errors="0")

    def add(group: str, name: str, seconds: float, failures: list[str], skipped: str | None, output: list[str]) -> None:
        names = {"classname": escape.plain(group), "name": escape.plain(name)}
        case = ElementTree.SubElement(suite, "testcase", names, time=str(seconds))
        if failures:
            text = escape.plain("\n".join(failures))
            ElementTree.SubElement(case, "failure", message=text.partition("\n")[0]).text = text
        elif skipped:
            ElementTree.SubElement(case, "skipped", message=escape.plain(skipped))
        if output:
            ElementTree.SubElement(case, "system-out").text = escape.plain("\n".join(output))

    add("gate", "the run as a whole", 0, comparison.objections, None, comparison.notes)
    for cell in {cell.id: cell for cell in (*comparison.base.cells, *comparison.new.cells)}.values():
        told = {blocks: [_told(each) for each in changes[cell.id] if each.blocks == blocks] for blocks in (True, False)}
        skipped = None if cell.status == "pass" else f"{cell.status}: {cell.reason or 'no regression'}"
        add(f"{cell.op}.{cell.kernel}", cell.id, cell.seconds, told[True], skipped, told[False])
    for attribute, path in (("tests", "testcase"), ("failures", "*/failure"), ("skipped", "*/skipped")):
        suite.set(attribute, str(len(suite.findall(path))))
    root = ElementTree.Element("testsuites")
    root.append(suite)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))


def _sections(comparison: Comparison) -> Iterator[tuple[str, list[Change]]]:
    for approved in (False, True):
        for kind, heading in HEADINGS.items():
            if found := [c for c in comparison.changes if c.kind == kind and (c.allowed is not None) == approved]:
                yield f"{'Allowed: ' * approved}{heading} ({len(found)})", found


def _detail(change: Change) -> str:
    return " ".join(change.detail.split()) + (f" [{change.allowed}]" if change.allowed else "")


def _told(change: Change) -> str:
    return f"{change.kind}: {_detail(change)}"


def _remedy(change: Change) -> str:
    return change.cell.workaround.description if change.cell.workaround and change.blocks else ""


def _example_entry(comparison: Comparison) -> str | None:
    """One that approves all that blocks the first cell."""
    approvable = [change for change in comparison.changes if change.blocks and change.kind != "not_judged"]
    if not (approvable and comparison.new.complete):
        return None
    first = approvable[0].cell.id
    kinds = list(dict.fromkeys(change.kind for change in approvable if change.cell.id == first))
    listed = f"[{', '.join(kinds)}]" if kinds[1:] else kinds[0]
    return f"- {{cell: {json.dumps(first)}, change: {listed}, reason: ...}}"
