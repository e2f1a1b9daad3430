"""The published page, against the results files and on the jobs that visitors bring to it."""

import gzip
import json
import random
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from conformance.report.recipes import RECIPES, recipes_of

from .browser import CHROMIUM, chromium, load
from .support import ROOT

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH, or in CHROMIUM")
ADDRESS = (ROOT / "reports/index.html").as_uri()
AXES = ("device", "torch", "op", "kernel", "dtype", "autocast", "world_size")
STATUSES = {"fail": ("fail", "crash", "timeout"), "unsupported": ("unsupported",)}
# What a visitor can see or unfold, read from the elements alone.
READ_PAGE = """() => {
  const isShown = (element) => !element.closest("[hidden]");
  const all = (selector, root = document) => [...root.querySelectorAll(selector)].filter(isShown);
  const texts = (selector, root) => all(selector, root).map((each) => each.textContent.replace(/^, /, "").trim());
  const target = (link) => decodeURIComponent(link.hash.slice(1)).replace(/(@.*)-\\d+$/, "$1");
  return {
    cells: all(".grid a:not(.faded, .not_run)").map((link) => [target(link), link.classList[1]]),
    emptyRows: all(".grid tbody tr, .operator[data-of]").filter((row) => !all(".mark:not(.faded)", row)[0]).length,
    findings: all("#faults .finding").map((finding) => ({
      op: finding.querySelector("h3").firstChild.data.trim(),
      cause: finding.textContent.includes("No known issue covers it") ? null : texts(".cause", finding)[0],
      kernels: texts("h3 .note", finding),
      isBorrowed: all(".aside", finding).length > 0,
      chips: all(".history a", finding).map((link) => [link.dataset.outcome, target(link)]),
      codes: all(".cure > div", finding).map((each) => [all("pre", each)[0].textContent, target(all("a", each)[0])]),
    })),
    operators: all(".operator .name").map((link) => [link.textContent, target(link)]),
    timed: texts("#speed summary > b"),
    notRun: texts("#not-run p").filter((line) => line.startsWith("Ops on")),
    saysNoFault: all("#no-findings").length > 0,
    answer: texts("#answer")[0],
  };
}"""


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        page = browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()
        trouble = []
        page.on("pageerror", trouble.append)
        load(page, ADDRESS)
        yield page
        assert not trouble


@pytest.fixture
def visit(tab):
    def go(suffix=""):
        """As Back and Forward do, which spares loading the page again."""
        tab.evaluate("to => history.pushState(null, '', location.pathname + to)", suffix)
        tab.evaluate("dispatchEvent(new Event('popstate'))")
        return tab

    return go


@pytest.fixture(scope="module")
def cells():
    """Straight from the files, without the code that draws the page."""
    found, ops = [], {}
    for path in sorted((ROOT / "reports/results").glob("*.json.gz")):
        results = json.loads(gzip.decompress(path.read_bytes()))
        ops |= {op: SimpleNamespace(weights=notes["weights"]) for op, notes in results.get("ops", {}).items()}
        torch = results["environment"]["packages"]["torch"].partition("+")[0]
        for cell in results["cells"]:
            failures = [failure for check in cell["checks"].values() for failure in check["failures"]]
            cures = filter(None, (each.get("workaround") for each in (cell, *failures)))
            told = SimpleNamespace(**{axis: str(cell.get(axis, torch)) for axis in AXES}, status=cell["status"])
            told.link, told.is_swept = f"{cell['id']}@{torch}", cell["kernel"] == "torch_opinfo"
            told.causes, told.codes = {each["known"] for each in failures}, {each["code"] for each in cures}
            told.is_foreign = cell.get("ruled_out") == "device"  # left out if its machine lacked that device
            told.is_timed = bool(cell.get("timings") or cell.get("not_timed") or cell.get("untimed"))
            told.is_a_benchmarks = "bench" in path.name
            found.append(told)
    in_the_grid = {cell.link for cell in found if not cell.is_a_benchmarks}
    for cell in found:
        cell.is_foreign |= cell.is_a_benchmarks and cell.link in in_the_grid  # the matrix's verdict stands for it
        cell.recipes = recipes_of(cell, ops.get(cell.op))
    return found


def fits(cell, wanted):
    return (
        all(getattr(cell, axis) == wanted[axis] for axis in AXES if axis in wanted)
        and ("recipe" not in wanted or wanted["recipe"] in cell.recipes)
        and ("status" not in wanted or cell.status in STATUSES[wanted["status"]])
    )


def some_filters(seed, cells):
    """Mostly the values of one cell that fails, so that something is left, and now and then another's."""
    generator = random.Random(seed)
    failing = [cell for cell in cells if cell.causes and not cell.is_swept]
    usual = generator.choice(failing)
    wanted = {axis: getattr(usual if generator.random() < 0.8 else generator.choice(failing), axis) for axis in AXES}
    wanted |= {"recipe": generator.choice(usual.recipes or [*RECIPES]), "status": generator.choice([*STATUSES])}
    return dict(generator.sample(sorted(wanted.items()), generator.randint(1, 4)))


def check_finding(finding, matching, by_link, wanted):
    def has_it(cell):
        return cell.op == finding["op"] and finding["cause"] in cell.causes

    if finding["isBorrowed"]:
        others = {name: value for name, value in wanted.items() if name != "recipe"} | {
            "dtype": "fp32",
            "autocast": "off",
        }
        borrowed = [cell for own in by_link.values() for cell in own if has_it(cell) and fits(cell, others)]
        assert borrowed
        matching = [*matching, *borrowed]
    own = [cell for cell in matching if has_it(cell)]
    assert own
    assert set(finding["kernels"]) <= {cell.kernel for cell in own}
    if finding["cause"] and not finding["isBorrowed"]:
        assert set(finding["kernels"]) == {cell.kernel for cell in own}
    assert {cell.link for cell in own} & {link for outcome, link in finding["chips"] if outcome == "fails"}
    for outcome, link in finding["chips"]:
        assert any(has_it(cell) == (outcome == "fails") and cell.status != "not_run" for cell in by_link[link])
    for code, link in finding["codes"]:
        assert any(cell.link == link and code in cell.codes for cell in own)


def test_it_shows_what_the_results_say_whatever_the_filters(visit, cells):
    by_link = {}
    for cell in (cell for cell in cells if not cell.is_swept):
        by_link.setdefault(cell.link, []).append(cell)
    for wanted in (some_filters(seed, cells) for seed in range(25)):
        print(wanted)
        seen = visit(f"?{urlencode(wanted)}").evaluate(READ_PAGE)
        everything = [cell for cell in cells if fits(cell, wanted)]
        matching = [cell for cell in everything if not cell.is_swept and cell.status != "not_run"]
        drawn = {(link, {"partial": "pass", "workaround": "fail"}.get(state, state)) for link, state in seen["cells"]}
        assert drawn <= {(cell.link, cell.status) for cell in matching}
        assert drawn >= {(cell.link, cell.status) for cell in matching if not cell.is_foreign}
        assert not seen["emptyRows"]
        faults = {(cell.op, cause) for cell in matching for cause in cell.causes}
        assert faults <= {(finding["op"], finding["cause"]) for finding in seen["findings"]}
        for finding in seen["findings"]:
            check_finding(finding, matching, by_link, wanted)
        swept = {(cell.op, cell.link) for cell in everything if cell.is_swept}
        assert {op for op, _ in seen["operators"]} == {op for op, _ in swept}
        assert set(map(tuple, seen["operators"])) <= swept
        assert {cell.op for cell in matching if cell.is_timed} <= set(seen["timed"]) <= {cell.op for cell in matching}
        is_clean = "status" not in wanted and not seen["findings"] and any(cell.status == "pass" for cell in matching)
        assert seen["saysNoFault"] == is_clean
        assert not (seen["answer"] == "No cell matches." and (drawn or swept or seen["findings"]))


def test_it_names_the_ops_that_never_ran_on_a_device(visit, cells):
    of_matrix = [cell for cell in cells if not cell.is_swept]
    for device in {cell.device for cell in of_matrix}:
        ran = {cell.op for cell in of_matrix if cell.device == device and (cell.status == "pass" or cell.causes)}
        refused = {cell.op for cell in of_matrix if cell.device == device and cell.status == "unsupported"}
        lines = visit(f"?device={device}").evaluate(READ_PAGE)["notRun"]
        named = {op for line in lines for op in line.partition(": ")[2].removesuffix(".").split(", ")}
        assert named - refused == {cell.op for cell in of_matrix} - ran - refused
        assert not named & ran


def test_on_a_phone_nothing_is_wider_than_the_screen(visit):
    page = visit()
    desktop = page.viewport_size
    page.set_viewport_size({"width": 360, "height": 740})
    for suffix in ("?q=attention", "?q=nn.functional.interpolate", "?q=training"):
        assert visit(suffix).evaluate("document.documentElement.scrollWidth") <= 360
    page.set_viewport_size(desktop)


def findings(page, op=""):
    return page.locator("#faults .finding:visible").filter(has=page.locator("h3", has_text=op))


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
    chips = "finding => [...finding.querySelectorAll('.history .first > :first-child')].map(chip => chip.textContent)"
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
        ("LigerRMSNorm", "rms_norm"),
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
    finding.locator(".copy:visible").first.click()
    expect(finding.locator(".copy:visible").first).to_have_text("Copied")
    assert "def safely" in finding.page.evaluate("navigator.clipboard.readText()")


def test_the_operators_can_be_searched(visit):
    page = visit("?q=torch.linalg.svd&torch=2.16.0")
    expect(page.locator("#operators .name:visible")).to_have_text(["linalg.svd", "linalg.svdvals"])
    expect(page.locator("#answer a")).to_have_attribute("href", "#operators")
