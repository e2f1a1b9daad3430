"""The table as one self-contained HTML page."""

from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment

from conformance.report import details, diagnosis, escape, scatter, speed, sweep, terminal, training
from conformance.report.findings import DOCUMENTED, faultless, findings_of, plainest, refusals_of
from conformance.report.recipes import RECIPES
from conformance.report.table import Table
from conformance.report.topics import Topics
from conformance.results.files import write_atomically
from conformance.results.record import count, times
from conformance.spec.policy import PART_LIMIT, WHOLE_LIMIT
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
    templates.globals.update(
        speed=speed, sweep=sweep, scatter=scatter, training=training, plainest=plainest, documented=DOCUMENTED
    )
    findings, topics = findings_of(table), Topics(table)
    orders = sorted({finding.order(gravity) for finding in findings for gravity in finding.gravities})
    facts = {
        "texts": topics.texts,
        "recipes": {name: [column in own for column in table.columns] for name, own in topics.recipes.items()},
        "ops": {
            op: {"about": notes.about, "finds": {name: each.finds for name, each in notes.profiles.items()}}
            for op, notes in table.ops.items()
        },
        "limits": {"whole": WHOLE_LIMIT, "part": PART_LIMIT},
        "columns": table.columns,
    }
    page = templates.get_template("index.html").render(
        table=table,
        findings=findings,
        ranks={order: rank for rank, order in enumerate(orders)},
        refusals=refusals_of(table),
        faultless=faultless(table),
        speeds=speed.speeds_of(table),
        operators=sweep.rows_of(table),
        studies=training.studies_of(table),
        topics=topics,
        recipes={name: words for name, words in RECIPES.items() if name in topics.recipes},
        facts=facts,
        kernels_per_block=_KERNELS_PER_BLOCK,
    )
    write_atomically(path, page)
