"""The page, in a real browser."""

import pytest
from playwright.sync_api import expect

from conformance.report.page import write_page
from conformance.report.table import Table
from conformance.results.failure import Failure, Raised
from conformance.results.model import CheckResult

from .browser import CHROMIUM, chromium, load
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


def failing(check, cause, profile="tall", when=(), variant=None, **fields):
    """A cell with one known fault, which its first profile lacks."""
    failure = Failure(
        kind="wrong_values", message="wrong", profile=profile, severity="everyday", known=cause, variant=variant
    )
    failure.when, failure.input = list(when), "shrunk" if when else None
    checks = {check: CheckResult(status="fail", failures=[failure])}
    return passing_cell(
        status="fail", severity="everyday", checks=checks, known=[{"reason": cause}], advice_seconds=1, **fields
    )


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """An op for each thing that a finding may have to say."""
    other_code = WORKAROUND | {"code": "def safely(): 'on xla'"}
    skips = [{"kind": "setting", "name": "attn_mask", "wanted": "boolean", "used": "none"}]
    newest = [
        passing_cell(op="mended"),
        failing("forward", "It broke.", op="broken"),
        failing("forward", "It is new.", op="added"),
        passing_cell(op="skipping", skips=[{"kind": "profile", "name": "tall"}]),
        failing("backward", "The tail is lost.", when=["width is 65", "the logits are far below zero"], op="shrunk"),
        failing("second_backward", "It scales in place.", op="twice"),
        failing("strided", "It ignores strides.", variant="StridedUpstream(expanded)", op="strides"),
        *(
            failing("inputs_untouched", "It overwrites.", op=op, kernel="liger_x", dtype="fp32")
            for op in ("rms_norm", "gelu")
        ),
        idle_cell(op="rms_norm", kernel="liger_x"),
        passing_cell(op="gelu", kernel="liger_x"),
        passing_cell(op="rms_norm", kernel="torch"),
        failing("forward", "It sums in half.", op="cured", workaround=WORKAROUND),
        failing("forward", "It sums in half.", op="cured", device="xla", workaround=other_code),
        failing("forward", "It sums in half.", op="cured", kernel="other"),
        passing_cell(op="attention", kernel="flash", skips=skips, timings=[timing(3)]),
        passing_cell(op="attention", kernel="efficient", timings=[timing(2)]),
        passing_cell(op="attention", kernel="cudnn"),
        passing_cell(op="cumsum", kernel="torch_opinfo"),
    ]
    oldest = [
        *(failing("forward", "It was wrong.", op=op) for op in ("mended", "skipping")),
        passing_cell(op="broken"),
        failing_cell(op="cumsum", kernel="torch_opinfo"),
    ]
    runs = [
        results_of(*own, torch=torch, suite_version="0.4.0") for own, torch in [(oldest, "2.9.1"), (newest, "2.10.0")]
    ]
    runs.append(results_of(passing_cell(op="gelu", device="cuda"), torch="2.10.0"))
    write_page(Table(runs), path := tmp_path_factory.mktemp("cases") / "index.html")
    return path.as_uri()


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def visit(browser, address):
    trouble, pages = [], []

    def open_page(suffix="", at=address, **options):
        pages.append(page := browser.new_page(**options))
        page.on("pageerror", trouble.append)
        page.on("dialog", trouble.append)
        page.on("request", lambda request: request.url.startswith(at) or trouble.append(request.url))
        if options.get("java_script_enabled", True):
            return load(page, at + suffix)
        page.goto(at + suffix)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not trouble


def shown(page):
    return page.locator(".finding:visible"), page.locator(".grid a:visible:not(.faded)")


def test_filters_answer_the_question_and_survive_a_reload(visit):
    page = visit()
    for name, value in (("op", "rnnt_loss"), ("autocast", "bf16"), ("torch", "2.9.1")):
        page.select_option(f"[name={name}]", value)
    load(page, page.url)
    findings, cells = shown(page)
    expect(cells).to_have_text(["✗→✓!"])
    expect(findings).to_contain_text(["Passes when run in fp32"])
    expect(findings.locator(".history a")).to_have_text(["2.9.1 fails", "2.10.0 fixed"])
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
    rows = page.locator("#speed tbody tr:visible:not(.left-out)")
    expect(rows).to_contain_text(["1.00×", "9.00×"])
    expect(page.locator("#speed .plot:visible [data-of]")).to_have_count(2)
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


def test_every_step_back_changes_the_view(visit):
    page = visit()
    page.get_by_role("button", name="Clear").click()
    page.locator("[name=q]").press_sequentially("norm ")
    page.get_by_label("large").check()
    shown(page)[1].first.click()
    page.get_by_role("link", name="Close").click()
    page.go_back()
    expect(page.locator("#panel")).to_be_visible()
    page.go_back()
    expect(page.locator("#panel")).to_be_hidden()
    page.go_back()
    expect(page.get_by_role("radio", name="typical")).to_be_checked()
    page.go_back()
    expect(page.locator("[name=q]")).to_have_value("")
    page.go_back()
    assert page.url == "about:blank"


def test_fixed_not_yet_there_and_not_run_are_three_answers(visit, cases):
    page = visit("?torch=2.9.1", cases)
    for torch, op, answer in [
        ("2.9.1", "broken", "Not yet there in 2.9.1."),
        ("2.9.1", "added", "Not run in 2.9.1."),
        ("2.10.0", "mended", "Fixed in 2.10.0."),
        ("2.10.0", "skipping", "Hidden by another failure or a skip in 2.10.0."),
    ]:
        page.select_option("[name=torch]", torch)
        page.fill("[name=q]", op)
        expect(page.locator("#elsewhere .finding:not([hidden]) .aside")).to_have_text(answer)
        assert ("was not run" in page.inner_text("#answer")) == (op == "added")


def test_silence_is_not_taken_for_a_pass(visit, cases):
    page = visit("?device=cuda", cases)
    expect(page.locator("#no-findings")).to_be_visible()
    expect(page.locator("#not-run summary")).to_contain_text("10 of 11 ops and gelu · liger_x on cuda")
    expect(page.locator("#older-suite")).to_contain_text("The results on cuda are from an older suite, 0.1.0")
    page.select_option("[name=op]", "twice")
    expect(page.locator("#no-findings")).to_be_hidden()
    expect(page.locator("#not-run summary")).to_contain_text("twice on cuda")


def test_a_fault_that_needs_something_says_when_and_not_every_day(visit, cases):
    page = visit(at=cases)
    for op, when in {
        "shrunk": "When width is 65 and the logits are far below zero.",
        "twice": "When backward runs twice.",
        "strides": "When the upstream gradient is expanded.",
    }.items():
        page.select_option("[name=op]", op)
        expect(shown(page)[0].locator(".when")).to_have_text(when)
        shown(page)[1].click()
        expect(page.locator("#panel")).to_contain_text(f"fails w{when[1:-1]}")
        assert "every day" not in shown(page)[0].text_content() + page.inner_text("#panel")
        page.keyboard.press("Escape")
    page.select_option("[name=op]", "added")
    expect(shown(page)[0]).to_contain_text("every day")


def test_a_recipe_meets_a_fault_of_fp32_unless_its_own_cell_passes(visit, cases):
    page = visit("?recipe=bf16&q=overwrites", cases)
    expect(shown(page)[0].locator("h3")).to_have_text(["rms_norm liger_x"])
    expect(page.locator(".aside")).to_contain_text("not checked for liger_x on cpu")


def test_workarounds_share_no_cell_and_show_the_code_that_ran(visit, cases):
    page = visit("?op=cured", cases)
    lines = page.locator(".finding:visible .cure:visible")
    expect(lines).to_have_text(
        ["Passes when run in fp32 (for mine)", "No workaround found (for other)"], use_inner_text=True
    )
    page.select_option("[name=device]", "xla")
    lines.click()
    expect(page.locator("pre:visible")).to_have_text(["def safely(): 'on xla'"])


def test_a_class_name_finds_its_op_and_library(visit, cases):
    page = visit(at=cases)
    for name, kernels in {
        "liger_kernel.LigerRMSNormFunction": ["liger_x"],
        "LlamaRMSNorm": ["torch", "liger_x"],
    }.items():
        page.fill("[name=q]", name)
        expect(page.locator(".grid tbody:visible .name")).to_have_text([f"rms_norm {each}" for each in kernels])


def test_the_best_says_what_it_skipped_and_an_untimed_kernel_has_a_row(visit, cases):
    page = visit(at=cases)
    expect(page.locator(".winners")).to_have_text(
        "best is flash in bf16, at 3.00×, but it skipped attn_mask=boolean."
        " With nothing skipped, it is efficient in bf16, at 2.00×",
        use_inner_text=True,
    )
    expect(page.locator("#speed tbody tr").last).to_contain_text("cudnnNot timed")


def test_an_operator_opens_to_its_failure_and_its_other_versions(visit, cases):
    page = visit("?q=cumsum&torch=2.9.1", cases)
    expect(page.locator("#answer")).to_have_text("Among all of PyTorch's operators: 1")
    page.locator(".operator:visible .name").click()
    expect(page.locator("#panel")).to_contain_text("bias.grad is over the floor")
    page.locator("#panel .versions").get_by_role("link", name="2.10.0").click()
    expect(page.locator("#panel")).to_contain_text("passes on torch 2.10.0")
