"""How soon the published table answers, and one of 20,000 cells: python -m benchmarks.page_load"""

import tempfile
import time
from pathlib import Path
from statistics import median

from tabulate import tabulate

from conformance.report.page import write_page
from conformance.report.table import Table
from conformance.results.files import read_results
from conformance.results.merge import merge
from tests.browser import chromium, load

RESULTS = Path(__file__).parents[1] / "reports/results"
CELLS = 20_000
REPEATS = 5
# Lighthouse's stand-in for a mid-range phone: its screen, and a processor four times slower.
SCREENS = {"desktop": ({"width": 1280, "height": 720}, 1), "phone": ({"width": 412, "height": 823}, 4)}
MOMENTS = ["first-contentful-paint", "findings", "everything"]
MARKS = "(names) => names.map((name) => performance.getEntriesByName(name)[0].startTime / 1000)"
PAINTED = "() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def inflated(run):
    """Real cells that ran, with all their details, under many kernels' names."""
    ran = [cell for cell in run.cells if cell.ran]
    copies = (
        cell.model_copy(update={"kernel": f"k{index}", "id": cell.id.replace("-torch-", f"-k{index}-")})
        for index in range(CELLS // len(ran) + 1)
        for cell in ran
    )
    return run.model_copy(update={"cells": list(copies)[:CELLS]})


def measure(browser, path, viewport, slowdown):
    """In seconds. The page marks when its findings answer to the filters, and when all else is there."""
    page = browser.new_page(viewport=viewport)
    page.context.new_cdp_session(page).send("Emulation.setCPUThrottlingRate", {"rate": slowdown})
    seconds = load(page, path.as_uri()).evaluate(MARKS, MOMENTS)
    for step in (
        "form.op.value = 'rnnt_loss', form.op.dispatchEvent(new Event('input', {bubbles: true}))",
        "history.pushState(null, '', document.querySelector('[data-op=rnnt_loss] a').hash), route()",
    ):
        page.evaluate(PAINTED)
        started = time.perf_counter()
        page.evaluate(step)
        page.evaluate(PAINTED)
        seconds.append(time.perf_counter() - started)
    page.locator("#panel svg").first.wait_for()
    page.close()
    return seconds


def main():
    tables = {
        "published": Table(merge({path.name: read_results(path) for path in sorted(RESULTS.glob("*.json.gz"))})),
        "inflated": Table([inflated(read_results(RESULTS / "torch-2.14.1.json.gz"))]),
    }
    rows = []
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        for name, table in tables.items():
            write_page(table, path := Path(folder, f"{name}.html"))
            for screen, setting in SCREENS.items():
                timings = zip(*(measure(browser, path, *setting) for _ in range(REPEATS)), strict=True)
                rows.append([name, len(table.entries), path.stat().st_size / 1e6, screen, *map(median, timings)])
    headers = ["Table", "Cells", "MB", "Screen", "Drawn", "Findings", "Everything", "Filter", "Open a cell"]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
