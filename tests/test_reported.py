"""Every re-enacted report, unless the docs say that the suite gets it wrong."""

import json

import pytest

from .reported import FOUND, Report, reports
from .support import ROOT

SCORES = (ROOT / "docs/scores.md").read_text()
MISSED, ACCUSED = (
    SCORES.partition(heading)[2].partition("\n#")[0] for heading in ("### Missed", "### Twins that fail")
)
INPUTS = json.loads(FOUND.read_text())
EFFORTS = (1, 4)  # on another processor, the search may need a few more inputs
every_report = pytest.mark.parametrize("path", reports(), ids=lambda path: path.stem)


def is_found(report):
    return any(report.judged("bad", effort).status == "fail" for effort in EFFORTS)


@every_report
def test_a_fault_is_told_from_its_fix_on_the_input_that_was_found(lab, path):
    name = f"`{path.stem}`"
    found = "example" if name in MISSED else INPUTS.get(path.stem, "example")
    report = Report(lab, path, stress=found != "example")
    report.names["trigger"]()
    assert name in MISSED or report.judged("bad", only=found).status == "fail" or is_found(Report(lab, path))
    assert name in ACCUSED or (fixed := report.judged("ok", only=found)).status != "fail", fixed.why


@every_report
@pytest.mark.thorough
def test_the_search_finds_a_fault_and_nothing_in_its_fix(lab, path):
    report, name = Report(lab, path), f"`{path.stem}`"
    assert name in MISSED or is_found(report)
    assert name in ACCUSED or (fixed := report.judged("ok")).status == "pass", fixed.why
