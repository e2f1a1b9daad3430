"""The table as one self-contained HTML page."""

import base64
import gzip
import json
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment

from conformance.report import details, diagnosis, escape, scatter, speed, sweep, terminal, training
from conformance.report.findings import DOCUMENTED, faultless, findings_of, refusals_of
from conformance.report.history import OUTCOMES
from conformance.report.index import Index
from conformance.report.recipes import RECIPES, recipes_of
from conformance.report.table import Table
from conformance.results.files import write_atomically
from conformance.results.record import count, times
from conformance.spec.policy import PART_LIMIT, WHOLE_LIMIT
from conformance.templating import templates_of

_KERNELS_PER_BLOCK = 32  # the browser lays out only the blocks that are in view
_CELLS_PER_PACK = 400  # opening a cell unpacks this many
_MOST_PLAIN_CELLS = 2000  # a larger table packs all but its findings, and needs scripts to show the rest


def page_templates() -> Environment:
    templates = templates_of("conformance.report", html=True)
    templates.tests["web_address"] = escape.is_web_address
    templates.filters["fragment"] = lambda anchor: quote(anchor, safe="+@", errors="backslashreplace")
    return templates


def write_page(table: Table, path: Path) -> None:
    templates = page_templates()
    templates.filters["packed"] = _packed
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.globals.update(details=details, diagnosis=diagnosis, terminal=terminal, times=times, count=count)
    templates.globals.update(speed=speed, sweep=sweep, scatter=scatter, training=training)
    findings = findings_of(table)
    index = Index(table, findings)
    cells = sorted([*table.entries, *table.swept], key=lambda entry: (entry.cell.is_swept, entry.cell.op))
    packs = [cells[start : start + _CELLS_PER_PACK] for start in range(0, len(cells), _CELLS_PER_PACK)]
    orders = sorted({finding.order(gravity) for finding in findings for gravity in finding.gravities})
    met = {name for entry in cells for name in recipes_of(entry.cell, table.ops.get(entry.cell.op))}
    templates.globals.update(table=table, index=index, documented=DOCUMENTED, is_large=len(cells) > _MOST_PLAIN_CELLS)
    page = templates.get_template("index.html").render(
        findings=findings,
        outcomes=OUTCOMES,
        ranks={order: rank for rank, order in enumerate(orders)},
        refusals=refusals_of(table),
        faultless=faultless(table),
        speeds=speed.speeds_of(table),
        operators=sweep.rows_of(table),
        studies=training.studies_of(table),
        recipes={name: words for name, words in RECIPES.items() if name in met},
        facts=_facts(table, index),
        packs=packs,
        kernels_per_block=_KERNELS_PER_BLOCK,
    )
    write_atomically(path, page)


def _facts(table: Table, index: Index) -> dict[str, object]:
    """What the page's script needs before it can filter."""
    return {
        "records": index.as_json(),
        "editions": [
            {
                "torch": edition.torch,
                "hardware": str(edition.hardware),
                "anchor": edition.anchor,
                "olderSuite": edition.results.suite_version if edition.is_of_older_suite else None,
            }
            for edition in table.editions
        ],
        "ops": {
            op: {"about": notes.about, "finds": {name: each.finds for name, each in notes.profiles.items()}}
            for op, notes in table.ops.items()
        },
        "limits": {"whole": WHOLE_LIMIT, "part": PART_LIMIT},
        "columns": table.columns,
    }


def _packed(value: object) -> str:
    """As `unpack` in packs.js reads it."""
    text = json.dumps(value, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()
