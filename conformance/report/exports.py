"""The table as Markdown and as CSV."""

import csv
import io
import textwrap
from collections.abc import Iterator
from urllib.parse import quote

from conformance.report import speed, sweep, training
from conformance.report.details import worst_error
from conformance.report.escape import is_web_address, markdown, markdown_table, plain, spreadsheet
from conformance.report.findings import DOCUMENTED, Finding, faultless, findings_of, never_run
from conformance.report.history import OUTCOMES
from conformance.report.table import Edition, Entry, Section, Table
from conformance.report.terminal import tally

_AXES = ("id", "op", "kernel", "dtype", "autocast", "device", "world_size", "status")


def as_markdown(table: Table) -> str:
    findings = findings_of(table)
    blocks = ["# Mixed-precision conformance"]
    runs = [_run_in_words(each) for each in table.editions]
    blocks += ["\n".join(f"- {markdown(run)}" for run in runs), "## Findings"]
    if findings:
        headers = ["Op", "Kernel", "Severity", "Fault", "Where", "torch", "Passes"]
        blocks.append(markdown_table([_finding_row(finding) for finding in findings], headers))
    if sound := faultless(table):
        blocks.append(f"No fault was found in {markdown(', '.join(sound))}.")
    blocks += [markdown(f"Not run on {device}: {', '.join(ops)}.") for device, ops in never_run(table).items()]
    legend = "; ".join(f"{sign} {meaning}" for _, sign, meaning in table.legend)
    blocks += ["## Cells", f"Columns are dtype / autocast. {markdown(legend)}."]
    for section in table.sections:
        blocks.append(f"### {markdown(section.title)}")
        blocks.append(f"Not run: {markdown(section.absence)}." if section.absence else _grid(table, section))
    blocks += sweep.as_markdown(table) + speed.as_markdown(table) + training.as_markdown(table)
    remedies = {code: cure.description for each in findings for cure in each.cures for code in cure.codes}
    if remedies:
        blocks += ["## Workarounds", "Replace `kernel(x, ...)` with `safely(kernel, x, ...)`."]
    for code, description in remedies.items():
        cured = (entry.cell for each in findings for cure in each.cures for entry in cure.codes.get(code, ()))
        places = dict.fromkeys(f"{cell.op} on {cell.device}" for cell in cured)
        blocks.append(markdown(f"For {', '.join(places)}, {description}:"))
        blocks.append(textwrap.indent(plain(code).rstrip(), "    "))
    return "\n\n".join(blocks) + "\n"


def as_csv(table: Table) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    figures = ["worst_times_floor", "worst_tensor", "worst_profile"]
    writer.writerow(
        [*_AXES, "torch", "hardware", "seed", "failed_checks", "message", "known", "workaround", *figures, "severity"]
    )
    writer.writerows([spreadsheet(str(value)) for value in _csv_row(entry)] for entry in (*table.entries, *table.swept))
    return text.getvalue()


def _run_in_words(edition: Edition) -> str:
    run = edition.results
    others = ", ".join(f"{name} {version}" for name, version in run.environment.packages.items() if name != "torch")
    suite = f", with the older suite {run.suite_version}" if edition.is_of_older_suite else ""
    where = f"torch {edition.torch}{f' ({others})' if others else ''} on {edition.hardware}"
    return f"{where}, seed {run.seed}{suite}: {tally(run)}"


def _finding_row(finding: Finding) -> list[str]:
    history = "; ".join(f"{label} {OUTCOMES[next(iter(own))]}" for label, own in finding.history.items())
    places, cures = " ".join(map(str, finding.places)), "; ".join(map(str, finding.cures))
    issue, fault = finding.issue, f"{finding.symptom}. {finding.cause}"
    fault += f" {DOCUMENTED}" if issue and issue.documented else ""
    gravity = next(iter(finding.gravities))
    severity = gravity.headline + (f"; when {gravity.when}" if gravity.when else "")
    texts = [finding.op, ", ".join(finding.kernels), severity, fault]
    row = [markdown(text) for text in (*texts, places, history, cures)]
    if issue and issue.link and is_web_address(issue.link):
        row[3] += f" [Upstream]({quote(issue.link, safe=':/?#=&%')})"
    return row


def _grid(table: Table, section: Section) -> str:
    rows = [
        [op, kernel, edition.label, *(row[column].sign if column in row else "" for column in table.columns)]
        for (op, kernel), editions in section.kernels.items()
        for edition, row in editions.items()
    ]
    headers = ["Op", "Kernel", "torch", *(" / ".join(column) for column in table.columns)]
    return markdown_table([list(map(markdown, row)) for row in rows], list(map(markdown, headers)))


def _csv_row(entry: Entry) -> Iterator[object]:
    cell, failures = entry.cell, list(entry.cell.failures())
    yield from (getattr(cell, axis) for axis in _AXES)
    yield from (entry.edition.torch, entry.edition.hardware, entry.edition.results.seed)
    yield " ".join(dict.fromkeys(name for name, _ in failures))
    yield cell.reason or (failures[0][1].message if failures else "")
    yield " ".join(known.reason for known in cell.known or ())
    yield cell.workaround.name if cell.workaround else ""
    if worst := worst_error(entry):
        tensor, error = worst
        yield from ("inf" if error.whole is None else error.whole, tensor, error.profile)
    else:
        yield from ("", "", "")
    yield cell.severity or ""
