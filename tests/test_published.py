"""What is committed under reports/."""

import gzip
import json
import re

import pytest
from jsonschema import Draft202012Validator

from conformance.report.exports import as_markdown
from conformance.report.table import Table
from conformance.results.files import read_results
from conformance.results.merge import merge

from .support import ROOT

FILES = sorted((ROOT / "reports/results").glob("*.json.gz"))


@pytest.fixture(scope="module")
def table():
    return Table(merge({path.name: read_results(path) for path in FILES}))


def test_the_table_is_made_from_these_results(table):
    """After a change, run `nox -s report`."""
    assert as_markdown(table) == (ROOT / "reports/table.md").read_text(encoding="utf-8")


def test_the_page_is_redrawn_only_when_its_content_changes(project):
    def draw(hash_seed, *files):
        project.env["PYTHONHASHSEED"] = hash_seed
        assert project.run("report", *files, "--out=.", fresh=True).returncode == 0
        return (project.folder / "index.html").stat().st_ino

    files = [ROOT / f"reports/results/{name}.json.gz" for name in ("compile", "cuda-bench", "cuda-libraries", "liger")]
    assert draw("1", *files) == draw("2", *files) != draw("2", *files[:2])


def test_mse_loss_raises_in_backward_in_2_9_1_only(table):
    old, *newer = table.by_id["mse_loss-torch-bf16+fp32-off-cpu-1"]
    assert (old.edition.torch, "backward raised" in old.cell.checks["runs"].failures[0].message) == ("2.9.1", True)
    assert {entry.cell.status for entry in newer} == {"pass"}
    assert [entry.changed_from for entry in newer] == [old, None]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_each_file_is_valid_and_names_no_machine(path):
    text = gzip.decompress(path.read_bytes()).decode()
    results = json.loads(text)
    schema = json.loads((ROOT / "schemas/results.schema.json").read_text())
    Draft202012Validator(schema).validate(results | {"cells": results["cells"][::20]})
    assert results["complete"]
    assert {cell["repro"] for cell in results["cells"]} - {None} == set(results["scripts"])
    assert not re.findall(r"(?<![\w.…}])/(?:home|root|tmp|usr|opt|var|Users)/\S*", text)
