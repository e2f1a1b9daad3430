"""The table as one self-contained HTML page."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment

from conformance.report import details, diagnosis, escape, scatter, speed, terminal, training
from conformance.report.findings import Finding, faultless, findings_of
from conformance.report.table import Entry, Table
from conformance.results.files import write_atomically
from conformance.results.model import CellResult
from conformance.results.record import count, times
from conformance.spec.budget import PART_LIMIT, WHOLE_LIMIT
from conformance.templating import templates_of

_KERNELS_PER_BLOCK = 32  # the browser lays out only the blocks that are in view


def page_templates() -> Environment:
    templates = templates_of("conformance.report", html=True)
    templates.tests["web_address"] = escape.is_web_address
    templates.filters["fragment"] = lambda anchor: quote(anchor, safe="+@", errors="backslashreplace")
    return templates


def write_page(table: Table, path: Path) -> None:
    templates = page_templates()
    templates.globals.update(details=details, diagnosis=diagnosis, terminal=terminal, times=times, count=count)
    templates.globals.update(speed=speed, scatter=scatter, training=training)
    findings = findings_of(table)
    messages, topics = _topics(table, findings)
    page = templates.get_template("index.html").render(
        table=table,
        findings=findings,
        faultless=faultless(table),
        speeds=speed.speeds_of(table),
        studies=training.studies_of(table),
        topics=topics,
        facts={"messages": messages, "limits": {"whole": WHOLE_LIMIT, "part": PART_LIMIT}, "columns": table.columns},
        kernels_per_block=_KERNELS_PER_BLOCK,
    )
    write_atomically(path, page)


def _topics(table: Table, findings: Sequence[Finding]) -> tuple[list[str], dict[Entry, str]]:
    """For the search: the distinct error messages, and each cell's findings (f0, f1...) and messages (m0, m1...)."""
    topics = defaultdict(list)
    for index, finding in enumerate(findings):
        for entry in finding.failures:
            topics[entry].append(f"f{index}")
    messages: dict[str, int] = {}
    for entry in table.entries:
        for message in _error_messages(entry.cell):
            topics[entry].append(f"m{messages.setdefault(message, len(messages))}")
    return list(messages), {entry: " ".join(names) for entry, names in topics.items()}


def _error_messages(cell: CellResult) -> list[str]:
    said = [failure.raised or failure.message for _, failure in cell.failures() if failure.fatal or failure.raised]
    refusals = filter(None, [cell.refusal, *(skip.refusal for skip in cell.skips)])
    return list(dict.fromkeys(map(str, [*said, *refusals])))
