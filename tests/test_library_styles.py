"""`python -m tests.library_styles` runs these at the full effort, on five seeds."""

import pytest

from .library_styles import KERNELS, verdict_on
from .reported import Report
from .support import ROOT

STRUCTURED = sorted((ROOT / "tests/structured").glob("*.py"))


@pytest.mark.parametrize("name", KERNELS)
def test_a_sound_kernel_is_not_accused(name):
    assert (verdict := verdict_on(name, effort=0.05)).ok, verdict


@pytest.mark.thorough
@pytest.mark.parametrize("path", STRUCTURED, ids=lambda path: path.stem)
def test_a_kernel_that_counts_on_the_structure_of_its_arguments_is_not_accused(path):
    """These are model-written and model-labelled too. The docs list those that fail."""
    outcome = Report(None, path).judged("ok")
    assert outcome.status == "pass" or f"`{path.stem}`" in (ROOT / "docs/scores.md").read_text(), outcome.why


def test_the_floor_allows_row_sums_from_the_stored_output_of_a_peaked_attention():
    outcome = Report(None, ROOT / "tests/structured/ring_attn_zigzag_causal.py").judged("ok", only="signed")
    assert outcome.status == "pass", outcome.why


def test_a_matrix_on_which_the_truth_is_wrong_too_is_left_out():
    report = Report(None, ROOT / "tests/structured/fla_solve_tril.py")
    report.names["transposed"] = lambda a: report.names["ok"](a).mT
    assert [report.judged(each, only="large").status for each in ("ok", "transposed")] == ["pass", "fail"]
