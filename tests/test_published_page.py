"""The published page, on the jobs that visitors bring to it."""

import pytest
from playwright.sync_api import expect

from .browser import CHROMIUM, chromium
from .support import ROOT

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH, or in CHROMIUM")
ADDRESS = (ROOT / "reports/index.html").as_uri()


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        page = browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()
        trouble = []
        page.on("pageerror", trouble.append)
        page.goto(ADDRESS)
        yield page
        assert not trouble


@pytest.fixture
def visit(tab):
    def go(suffix=""):
        """As Back and Forward do, which spares loading the page again."""
        tab.evaluate("to => history.pushState(null, '', location.pathname + to)", suffix)
        tab.evaluate("dispatchEvent(new Event('popstate')), dispatchEvent(new Event('hashchange'))")
        return tab

    return go


def findings(page, op=""):
    return page.locator(".finding:visible").filter(has=page.locator("h3", has_text=op))


def test_a_model_under_autocast_meets_the_ops_that_get_its_half_activations(visit):
    page = visit("?device=cpu&torch=2.16.0&recipe=autocast-bf16")
    expect(findings(page).first).to_contain_text("every day")
    expect(findings(page, "rnnt_loss")).to_contain_text(["no bf16 kernel"])
    expect(findings(page, "adamw").filter(has_text="half weights")).to_have_count(0)


def test_the_worst_comes_first_and_back_ends_share_a_finding(visit):
    attention = findings(visit("?device=cuda"), "attention")
    expect(attention.first).to_contain_text("keeps the upstream gradient's strides")
    expect(attention.first.locator("h3")).to_contain_text("torch sdpa_cudnn")
    expect(attention.filter(has_text="every attention weight as 1")).to_contain_text(["only at extremes"])


def test_a_finding_names_only_the_dtypes_and_modes_that_the_filters_leave(visit):
    def places(filters):
        page = visit(f"?device=cpu&op=layer_norm&kernel=torch&{filters}")
        return findings(page).filter(has_text="summed over the rows").locator(".place:visible").all_inner_texts()

    assert places("")[0].startswith("On cpu: fp16, bf16, ")
    assert [text.strip() for text in places("recipe=autocast-bf16")] == ["On cpu: bf16+fp32 under bf16 autocast."]


def test_a_workaround_names_only_the_version_that_the_filters_leave(visit):
    told = findings(visit("?device=cpu&torch=2.14.1&recipe=autocast-bf16"), "rnnt_loss").locator("summary:visible")
    assert told.first.inner_text().endswith("(cpu; bf16; torch 2.14.1)")


def test_a_search_that_finds_only_operators_leaves_no_empty_section(visit):
    page = visit("?q=cumsum")
    expect(page.locator("#findings:visible, #grid:visible, #training:visible")).to_have_count(0)
    expect(page.locator("#operators")).to_be_visible()


def test_all_of_a_finding_follows_the_device(visit):
    shown = findings(visit("?device=cuda&op=rnnt_loss&kernel=torch"))
    for summary in shown.locator("summary:visible").all():
        summary.click()
    assert "cpu" not in "".join(shown.all_inner_texts())
    assert shown.count() > 1


def test_a_version_that_did_not_run_on_a_device_names_one_that_did(visit):
    expect(visit("?device=cuda&torch=2.16.0").locator("#answer")).to_have_text(
        "torch 2.16.0 was not run on cuda. These were: 2.11.0"
    )


def test_no_two_chips_read_alike(tab):
    chips = "finding => [...finding.querySelectorAll('.history li > :first-child')].map(chip => chip.textContent)"
    for texts in tab.evaluate(f"[...document.querySelectorAll('.finding')].map({chips})"):
        assert len(set(texts)) == len(texts)


@pytest.mark.parametrize(
    ("query", "op"),
    [
        ("LayerNorm", "layer_norm"),
        ("nn.LSTM", "lstm"),
        ("F.scaled_dot_product_attention", "attention"),
        ("torch.nn.CrossEntropyLoss", "cross_entropy"),
        ("RNNTLoss", "rnnt_loss"),
        ("transducer", "rnnt_loss"),
        ("BatchNorm2d bfloat16", "batch_norm"),
        ("gpu", "attention"),
    ],
)
def test_search_knows_pytorchs_names(visit, query, op):
    expect(findings(visit(f"?q={query}"), op).first).to_be_visible()


def test_an_error_over_dtypes_leads_to_the_refusal_and_its_cure(visit):
    page = visit("?q=expected scalar type Half but found Float")
    expect(page.locator(".refusal:visible").first).to_contain_text("to one dtype")
    expect(page.locator("#no-findings")).to_be_hidden()


def test_fails_takes_in_those_with_a_workaround(visit):
    expect(
        visit("?op=layer_norm&kernel=torch&device=cpu&status=fail")
        .locator(".grid .workaround:visible:not(.faded)")
        .first
    ).to_be_visible()


@pytest.mark.parametrize(
    ("link", "words"),
    [
        ("#layer_norm-torch-bf16-off-cpu-1", ["on torch 2.16.0", "def safely", "Download repro.py", "aimed at"]),
        ("#layer_norm-torch-bf16+fp32-off-cpu-2@2.9.1", ["on torch 2.9.1"]),
        ("#attention-torch-bf16-off-cuda-1@2.11.0", ["on torch 2.11.0", "suite 0.2.0"]),
        (
            "#attention-sdpa_flash-bf16-off-cuda-1@2.11.0",
            ["does not take their options: boolean, additive, empty_rows"],
        ),
    ],
)
def test_links(visit, link, words):
    for each in words:
        expect(visit(link).locator("#panel")).to_contain_text(each)


def test_a_link_to_no_cell_says_so(visit):
    lost = visit("#layer_norm-torch-bf16-off-cpu-1@1.0").locator("#lost")
    expect(lost).to_have_text("This table has no cell layer_norm-torch-bf16-off-cpu-1@1.0. Open it in another version.")


def test_back_restores_the_filters(visit):
    page = visit()
    page.select_option("[name=device]", "cuda")
    page.select_option("[name=op]", "lstm")
    page.go_back()
    expect(page.locator("[name=op]")).to_have_value("")
    expect(page.locator("[name=device]")).to_have_value("cuda")
    expect(findings(page).first).not_to_contain_text("On cpu", use_inner_text=True)


def test_the_best_of_a_benchmark_follows_the_filters(visit):
    def best(filters):
        return visit(f"?op=linear&device=cuda&world_size=1&{filters}").locator(".winners:visible").inner_text()

    assert ("in fp16" in best("dtype=fp16"), "in bf16" in best("dtype=bf16")) == (True, True)
    assert best("dtype=fp32&autocast=off") == "nothing that passes clearly beats fp32"


def test_code_can_be_copied(visit):
    finding = findings(visit("?op=rnnt_loss&device=cpu&kernel=torch")).first
    finding.locator("summary:visible").first.click()
    finding.locator(".copy:visible").click()
    expect(finding.locator(".copy:visible")).to_have_text("Copied")
    assert "def safely" in finding.page.evaluate("navigator.clipboard.readText()")


def test_the_operators_can_be_searched(visit):
    page = visit("?q=torch.linalg.svd&torch=2.16.0")
    expect(page.locator("#operators tbody th:visible")).to_have_text(["linalg.svd", "linalg.svdvals"])
    expect(page.locator("#answer a")).to_have_attribute("href", "#operators")
