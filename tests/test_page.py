"""The page, in a real browser."""

import pytest
from playwright.sync_api import expect

from conformance.report.page import write_page
from conformance.report.table import Table
from conformance.results.failure import Raised

from .browser import CHROMIUM, chromium
from .samples import HOSTILE, failing_cell, idle_cell, passing_cell, raising_cell, results_of, timing

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH, or in CHROMIUM")
WORKAROUND = {"name": "fp32", "description": "when run in fp32", "code": "def safely(): ..."}
RNNT = {"op": "rnnt_loss", "autocast": "bf16"}
REFUSAL = Raised(type="TypeError", text="mixed dtype is not supported here")
ERROR = "Expected logits.scalar_type() == Half: logits must be float32 or float16 (half) type"


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    shared = [
        failing_cell(repro="repro/a.py", timings=[timing(9), timing(8, "large")]),
        passing_cell(dtype="fp32", timings=[timing(1), timing(1.5, "large")]),
        idle_cell("unsupported", dtype="fp16", reason=f"forward raised {REFUSAL}", refusal=REFUSAL),
        raising_cell(HOSTILE, kernel=HOSTILE, repro="repro/a.py"),
    ]
    scripts = {"repro/a.py": f"print({HOSTILE!r})"}
    old = results_of(*shared, raising_cell(ERROR, workaround=WORKAROUND, **RNNT), torch="2.9.1", scripts=scripts)
    new = results_of(*shared, passing_cell(**RNNT), torch="2.10.0", scripts=scripts)
    path = tmp_path_factory.mktemp("page") / "index.html"
    write_page(Table([old, new]), path)
    return path.as_uri()


@pytest.fixture
def visit(address):
    trouble = []

    def open_page(suffix="", **options):
        page = browser.new_page(**options)
        page.on("pageerror", trouble.append)
        page.on("dialog", trouble.append)
        page.on("request", lambda request: request.url.startswith(address) or trouble.append(request.url))
        page.goto(address + suffix)
        return page

    with chromium() as browser:
        yield open_page
    assert not trouble


def shown(page):
    return page.locator(".finding:visible"), page.locator(".grid a:visible:not(.faded)")


def test_filters_answer_the_question_and_survive_a_reload(visit):
    page = visit()
    for name, value in (("op", "rnnt_loss"), ("autocast", "bf16"), ("torch", "2.9.1")):
        page.select_option(f"[name={name}]", value)
    page.reload()
    findings, cells = shown(page)
    expect(cells).to_have_text(["✗→✓!"])
    expect(findings).to_contain_text(["Passes when run in fp32"])
    expect(findings.locator(".history a")).to_have_text(["2.9.1 fails", "2.10.0 passes"])
    page.get_by_role("button", name="Clear").click()
    expect(cells).to_have_count(10)
    assert "?" not in page.url
    expect(visit("?op=none").locator("#answer")).to_have_text("No cell matches.")


@pytest.mark.parametrize(
    ("query", "findings", "cells"),
    [
        ("rnnt bf16", 1, 2),
        (f'Traceback (most recent call last):\n  File "a.py", line 3\nRuntimeError: {ERROR}', 1, 1),
        ("must be float32", 1, 1),
        ("mixed dtype is not supported here", 0, 2),
        ("no such thing", 0, 0),
    ],
)
def test_search(visit, query, findings, cells):
    page = visit()
    page.fill("[name=q]", query)
    assert [each.count() for each in shown(page)] == [findings, cells]
    assert "?q=" in page.url


def test_a_link_opens_a_cell_to_its_plot_and_repro(visit):
    panel = visit("#layer_norm-mine-bf16-off-cpu-1@2.9.1").locator("#panel")
    expect(panel.locator("svg .over")).to_contain_text("452×")
    for text in ("on torch 2.9.1", "Dtypes out", "print("):
        expect(panel).to_contain_text(text)
    expect(visit("#layer_norm-mine-bf16-off-cpu-1").locator("#panel")).to_contain_text("on torch 2.10.0")


def test_users_text_is_shown_and_not_run(visit):
    page = visit()
    page.select_option("[name=kernel]", HOSTILE)
    shown(page)[1].first.click()
    expect(page.locator("#panel h2")).to_contain_text(HOSTILE)
    expect(page.locator("#panel details")).to_contain_text(HOSTILE)
    assert page.locator("img").count() == 0


def test_the_keyboard_reaches_opens_and_closes_a_cell(visit):
    page = visit()
    page.focus(".section > summary")
    for key in ("Tab", "ArrowDown", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#panel")).to_contain_text("mixed dtype")
    page.keyboard.press("Escape")
    expect(page.locator("#panel")).to_be_hidden()
    expect(page.locator(":focus")).to_have_attribute("href", "#layer_norm-mine-fp16-off-cpu-1@2.10.0")


def test_the_benchmarks_follow_the_size_and_the_filters(visit):
    page = visit("?torch=2.10.0")
    rows = page.locator("#speed tbody tr:visible")
    expect(rows).to_contain_text(["1.00×", "9.00×"])
    expect(page.locator("#speed .plot:visible [data-cell]")).to_have_count(2)
    page.get_by_label("large").check()
    expect(rows).to_contain_text(["1.50×", "8.00×"])
    page.select_option("[name=dtype]", "bf16")
    expect(rows).to_have_class(["unsound"])
    rows.get_by_role("link").click()
    expect(page.locator("#panel")).to_contain_text("Fails backward")


def test_without_scripts(visit):
    page = visit("#rnnt_loss-mine-bf16-bf16-cpu-1@2.9.1", java_script_enabled=False)
    assert [each.count() for each in shown(page)] == [3, 10]
    assert "def safely" in page.locator(".cell:visible").inner_text()
    assert not page.locator("#filters").is_visible()


def test_on_a_phone_in_the_dark(visit):
    page = visit(viewport={"width": 360, "height": 740}, color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 19, 24)")
