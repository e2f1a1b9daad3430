"""Results files, and the page and terminal output made from them."""

import csv
import html
from html.parser import HTMLParser
from urllib.parse import unquote

import pytest
from markdown_it import MarkdownIt

from conformance.cli.main import main
from conformance.errors import UsageError
from conformance.report.grid import mark
from conformance.report.table import STATES, Table
from conformance.results.files import gather_scripts, read_results, write_results

from .samples import HOSTILE, failing_cell, idle_cell, passing_cell, raising_cell, results_of
from .support import ROOT

pytestmark = pytest.mark.quick


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, attribute):
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]

    @property
    def marks(self):
        return [each["class"].removeprefix("mark ") for tag, each in self.tags if tag == "a" and "aria-label" in each]


@pytest.fixture
def report(tmp_path):
    def draw(*runs):
        for index, run in enumerate(runs):
            write_results(run, tmp_path / f"{index}.json")
        status = main(["report", *(str(tmp_path / f"{i}.json") for i in range(len(runs))), "--out", str(tmp_path)])
        return Page(tmp_path / "index.html") if status == 0 else status

    return draw


def test_every_cell_opens_to_its_details_and_nothing_is_fetched(report):
    page = report(results_of(failing_cell(), failing_cell(dtype="bf16+fp32")))
    cells = {each["id"] for _, each in page.tags if each.get("class") == "cell"}
    assert {unquote(href[1:]) for href in page.values("href") if href.startswith("#layer")} == cells
    assert len(cells) == 2
    assert all(href.startswith(("#", "data:")) for href in page.values("href"))
    assert not page.values("src")
    for shown in ("bias.grad is over the floor", "452×", "(stock PyTorch: bf16)"):
        assert shown in page.text


def test_only_a_pass_is_drawn_as_one(report):
    cells = [
        failing_cell(kernel="a", status="pass", checks={}),
        failing_cell(kernel="b", status="pass", checks={}, skips=[{"kind": "profile", "name": "tall"}]),
        failing_cell(kernel="c", known=[{"reason": "Why."}]),
        *(failing_cell(kernel=status, status=status) for status in ("fail", "crash", "timeout")),
        *(failing_cell(kernel=status, status=status, checks={}) for status in ("unsupported", "not_run", "error")),
        failing_cell(kernel="d", workaround={"name": "fp32", "description": "in fp32", "code": "pass"}),
    ]
    states = "pass, partial, fail, fail !, crash !, timeout !, unsupported, error, workaround !, not_run"
    assert report(results_of(*cells)).marks == states.replace("!", "unexpected").split(", ")
    assert list(map(mark, cells)) == ["ok", "ok*", "fail", "FAIL", "CRASH", "HANG", "n/a", "-", "ERROR", "FAIL"]
    assert len({sign for sign, _ in STATES.values()}) == len(STATES)


def test_users_text_stays_text(report, capsys, tmp_path):
    hostile = HOSTILE + "[bold]"
    known = [{"reason": hostile, "link": "javascript:alert(1)"}]
    page = report(results_of(failing_cell(f"{hostile}\x1b[2J", kernel=hostile), failing_cell(known=known)))
    assert "img" not in [tag for tag, _ in page.tags]
    assert "javascript:alert(1)" not in page.values("href")
    assert hostile in page.text
    assert f"{hostile}\\x1b[2J" in capsys.readouterr().out
    rendered = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render((tmp_path / "table.md").read_text())
    assert f"<td>{html.escape(hostile)}</td>" in rendered
    assert "<img" not in rendered
    assert "<a " not in rendered
    with (tmp_path / "table.csv").open(newline="") as file:
        assert next(csv.DictReader(file))["kernel"] == f"'{hostile}"


def test_a_fault_is_told_once_with_the_version_that_fixed_it(report, tmp_path):
    dtypes = ("fp16", "bf16", "bf16+fp32")
    old = results_of(*(raising_cell(f"no kernel for {name}", dtype=name) for name in dtypes), torch="2.9.1")
    new = results_of(*(passing_cell(dtype=name) for name in dtypes), torch="2.10.0")
    page = report(new, old)
    assert page.values("class").count("finding") == 1
    assert page.marks == ["fail unexpected"] * 3 + ["pass changed"] * 3
    assert "changed in 2.10.0" in page.text
    assert "| 2.9.1 fails; 2.10.0 fixed |" in (tmp_path / "table.md").read_text()


@pytest.mark.parametrize(
    ("error", "words"), [(0.9, "up to 90% off"), (2.41e6, "wholly wrong"), (5.8e-6, "under 0.001% off")]
)
def test_an_error_is_a_percentage_only_where_that_says_something(report, error, words):
    cell = failing_cell()
    cell.checks["backward"].measurements[0].relative = error
    assert words in report(results_of(cell)).text


def test_a_machine_with_no_gpu_adds_no_empty_rows_beside_one_that_has_one():
    without = results_of(passing_cell(), idle_cell(device="cuda"), idle_cell(device="xla"), torch="2.9.1")
    table = Table([without, results_of(passing_cell(device="cuda"))])
    shown = [(entry.cell.device, entry.cell.status) for entry in table.entries]
    assert shown == [("cpu", "pass"), ("xla", "not_run"), ("cuda", "pass")]


def test_another_processor_is_no_change_in_torch(report):
    other = results_of(passing_cell(), torch="2.11.0")
    other.environment.cpu = "Another CPU"
    page = report(results_of(failing_cell()), other)
    assert page.marks == ["fail unexpected", "pass"]
    assert "2.11.0, Another CPU" in page.text


def test_a_results_file_cannot_get_another_file_published(project):
    project.write("secret.py", "secret")
    project.write("run/repro/own.py", "own")
    cells = [failing_cell(repro="../secret.py"), failing_cell(dtype="fp16", repro="repro/own.py")]
    assert gather_scripts(results_of(*cells), project.folder / "run").scripts == {"repro/own.py": "own"}


def test_parts_of_one_run_share_a_row_and_other_seeds_get_their_own(report):
    skipped = failing_cell(status="not_run", checks={})
    page = report(
        results_of(skipped, failing_cell(dtype="fp16")), results_of(failing_cell()), results_of(failing_cell(), seed=1)
    )
    assert page.marks == ["fail unexpected"] * 3
    assert len(page.values("data-torch")) == 2
    assert "seed 1" in page.text


def test_conflicting_results_are_refused(report, capsys):
    assert report(results_of(failing_cell()), results_of(failing_cell(status="pass", checks={}))) == 2
    assert "is fail (backward) in" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{"format": 1, "ce', "cut short"),
        ("[]", "not a results file"),
        ("[" * 100_000, "not JSON"),
        ('{"format": true}', "not a results file"),
        ('{"format": 2}', "upgrade"),
        ('{"format": 1}', "suite_version"),
    ],
    ids=lambda text: text[:20],
)
def test_unreadable_results_are_refused(project, content, expected):
    with pytest.raises(UsageError, match=expected):
        read_results(project.write("results.json", content))


def test_a_file_of_the_first_release_is_drawn(report):
    results = read_results(ROOT / "tests/fixtures/results-format-1.json")
    assert len(report(results).marks) == len(results.cells) > 0
