"""Results files, and the page and terminal output made from them."""

import json
from html.parser import HTMLParser
from urllib.parse import unquote

import pytest

from conformance.cli.main import main
from conformance.errors import UsageError
from conformance.results.files import read_results, write_results

from .samples import failing_cell, results_of
from .support import ROOT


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
        return [attributes["data-mark"] for tag, attributes in self.tags if tag == "a" and "data-mark" in attributes]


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
    assert {unquote(href[1:]) for href in page.values("href") if href.startswith("#layer")} == set(page.values("id"))
    assert len(page.values("id")) == 2
    assert all(href.startswith(("#", "data:")) for href in page.values("href"))
    assert not page.values("src")
    for shown in ("bias.grad is over the floor", "452×", "(stock PyTorch: bf16)"):
        assert shown in page.text


def test_only_a_pass_is_drawn_as_one(report):
    cells = [
        failing_cell(kernel="a", status="pass", checks={}),
        failing_cell(kernel="b", status="pass", checks={}, skipped=["profile tall"]),
        failing_cell(kernel="c", known=[{"reason": "Why."}]),
        *(failing_cell(kernel=status, status=status) for status in ("fail", "crash", "timeout")),
        *(failing_cell(kernel=status, status=status, checks={}) for status in ("unsupported", "not_run", "error")),
    ]
    assert report(results_of(*cells)).marks == ["ok", "ok*", "fail", "FAIL", "CRASH", "HANG", "n/a", "-", "ERROR"]


def test_users_text_stays_text(report, capsys):
    hostile = '"><img src=x>[bold]{{7*7}}'
    known = [{"reason": hostile, "link": "javascript:alert(1)"}]
    page = report(results_of(failing_cell(f"{hostile}\x1b[2J", kernel=hostile), failing_cell(known=known)))
    assert "img" not in [tag for tag, _ in page.tags]
    assert "javascript:alert(1)" not in page.values("href")
    assert hostile in page.text
    assert f"{hostile}\\x1b[2J" in capsys.readouterr().out


def test_parts_of_one_run_share_a_table_and_other_seeds_get_their_own(report):
    skipped = failing_cell(status="not_run", checks={})
    page = report(
        results_of(skipped, failing_cell(dtype="fp16")), results_of(failing_cell()), results_of(failing_cell(), seed=1)
    )
    assert page.marks == ["FAIL"] * 3
    assert [tag for tag, _ in page.tags].count("h2") == 2


def test_conflicting_results_are_refused(report, capsys):
    assert report(results_of(failing_cell()), results_of(failing_cell(status="pass", checks={}))) == 2
    assert "is fail in" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{"format": 1, "ce', "cut short"),
        ("[]", "not a results file"),
        ('{"format": 2}', "upgrade"),
        ('{"format": 1}', "suite_version"),
    ],
)
def test_unreadable_results_are_refused(project, content, expected):
    with pytest.raises(UsageError, match=expected):
        read_results(project.write("results.json", content))


def test_a_format_1_file_opens_whole(report):
    path = ROOT / "tests/fixtures/results-format-1.json"
    results, stored = read_results(path), json.loads(path.read_text())
    assert results.model_dump(exclude_unset=True) == stored
    assert len(report(results).marks) == len(stored["cells"])
