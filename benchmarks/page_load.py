"""How soon a table of 20,000 cells answers, beside the published one: python -m benchmarks.page_load"""

import tempfile
import time
from pathlib import Path
from statistics import median

from tabulate import tabulate

from conformance.report.page import write_page
from conformance.report.table import Table
from conformance.results.files import read_results
from tests.browser import chromium

RESULTS = Path(__file__).parents[1] / "reports/results"
CELLS = 20_000
REPEATS = 5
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


def measure(browser, path):
    page = browser.new_page()
    steps = [
        lambda: page.goto(path.as_uri()),
        lambda: page.select_option("[name=op]", "rnnt_loss"),
        lambda: page.evaluate("location.hash = document.querySelector('[data-op=rnnt_loss] a').hash"),
    ]
    seconds = []
    for step in steps:
        started = time.perf_counter()
        step()
        page.evaluate(PAINTED)
        seconds.append(time.perf_counter() - started)
    page.locator("#panel svg").first.wait_for()
    page.close()
    return seconds


def main():
    tables = {
        "published": Table([read_results(path) for path in sorted(RESULTS.glob("*.json.gz"))]),
        "inflated": Table([inflated(read_results(RESULTS / "torch-2.14.1.json.gz"))]),
    }
    rows = []
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        for name, table in tables.items():
            write_page(table, path := Path(folder, f"{name}.html"))
            timings = zip(*(measure(browser, path) for _ in range(REPEATS)), strict=True)
            rows.append([name, len(table.entries), path.stat().st_size / 1e6, *map(median, timings)])
    headers = ["Table", "Cells", "MB", "Interactive, s", "Filter, s", "Open a cell, s"]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))
    print(
        f"{rows[1][1] / rows[0][1]:.1f}× the cells take {rows[1][3] / rows[0][3]:.1f}× as long to become interactive."
    )


if __name__ == "__main__":
    main()
