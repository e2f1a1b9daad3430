"""An audit as one self-contained HTML page."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from conformance.report import audit_text
from conformance.report.audit_cures import Cures
from conformance.report.chart import Chart, Series
from conformance.report.page import page_templates
from conformance.results.audit import LIMIT, AuditRecord, ModuleAudit, label
from conformance.results.files import write_atomically


def write_audit_page(audit: AuditRecord, path: Path) -> None:
    tree = list(_tree(audit))
    page = page_templates().get_template("audit.html")
    facts = {
        "audit": audit,
        "tree": tree,
        "chart": _chart(audit, [module for module, _ in tree]),
        "limit": LIMIT,
        "cures": Cures(),
    }
    write_atomically(
        path, page.render(facts, text=audit_text, label=label, has_table=path.with_name("index.html").exists())
    )


def _tree(audit: AuditRecord) -> Iterator[tuple[ModuleAudit, int]]:
    """Each module with its depth, after the one that called it."""
    called = defaultdict(list)
    for module in sorted(audit.modules, key=lambda module: -module.order):
        called[module.parent].append(module)
    waiting = [(module, 0) for module in called[None]]
    while waiting:
        module, depth = waiting.pop()
        yield module, depth
        waiting += [(child, depth + 1) for child in called[module.name]]


def _chart(audit: AuditRecord, modules: list[ModuleAudit]) -> Chart | None:
    """Only the innermost modules are on the lines, since one around them starts early and ends late."""
    callers = {module.parent for module in modules}

    def points(field: str, *, innermost: bool) -> list[tuple[float, float]]:
        plotted = (each for each in modules if not (innermost and each.name in callers))
        return [(each.order, value) for each in plotted if (value := getattr(each, field))]

    series = [
        Series("output, with what it inherits", points("output_error", innermost=True)),
        Series("gradient, with what it inherits", points("gradient_error", innermost=True)),
    ]
    names = {module.order: module for module in modules}
    lost = [(each.order, math.inf) for each in modules if each.accused and each.own_error is None]
    own = Series("own error", points("own_error", innermost=False) + lost, marks=names)
    flags = [(each.order, f"accused: {label(each.name)}") for each in audit.modules if each.accused][:3]
    if seen := audit.not_finite:
        flags += [
            (each.order, f"first {seen.kind}: {label(each.name)}") for each in modules if each.name == seen.module
        ]
    chart = Chart([*series, own], "modules, in the order of their first call", width=900, flags=flags)
    return chart if own.points or flags else None
