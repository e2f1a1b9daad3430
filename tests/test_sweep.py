"""`conformance sweep`, on a few operators."""

import re

import pytest
import torch

from conformance import assert_conforms
from conformance.checking.evidence import blind_spot
from conformance.report.sweep import policy_of
from conformance.results.files import read_results

from .support import Project

AREA = "nn.functional.interpolate.area"
OPERATORS = ["mm", "index_add", "sgn", "prod", "linalg.det", AREA, "rand_like", "bitwise_and", "zeros_like"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("sweep"))


@pytest.fixture(scope="module")
def done(project):
    return project.run("sweep", "-n", "1", "--out", "out", *(f"--op={name}" for name in OPERATORS))


@pytest.fixture(scope="module")
def cells(project, done):
    return {(cell.op, cell.dtype, cell.autocast): cell for cell in read_results(project.folder / "out").cells}


def test_a_known_fault_is_shown_and_forgiven(done, cells):
    assert done.returncode == 0, done.stderr
    assert "known index_add in fp16, bf16, fp16 autocast and bf16 autocast: at scale" in done.stdout
    assert {failure.profile for _, failure in cells["index_add", "bf16", "off"].failures()} >= {"repeated"}


def test_sound_operators_pass_forward_and_backward_on_samples_and_long_sums(cells):
    for name in ("mm", "sgn"):
        cell = cells[name, "fp16", "off"]
        assert (cell.status, set(cell.checks)) == ("pass", {"runs", "forward", "backward"})
        assert {"sample_1", "long_rows"} <= set(cell.profiles)


def test_the_autocast_policy_is_observed(cells):
    assert [cells[name, "bf16", "bf16"].policy for name in ("mm", "prod", "sgn")] == ["lower", "fp32", "input"]


def test_a_policy_that_depends_on_the_input_says_so(cells):
    assert policy_of(cells[AREA, "bf16", "bf16"]) == "run in fp32 for 5-D inputs; left alone for 3-D, 4-D inputs"


def test_a_refusal_of_half_precision_is_no_failure(cells):
    assert cells["linalg.det", "bf16", "off"].status == "unsupported"


def test_what_cannot_be_judged_is_listed_with_its_reason(cells):
    assert {name: (cell.status, cell.reason) for name in OPERATORS[-3:] if (cell := cells[name, "bf16", "off"])} == {
        "rand_like": ("not_run", "it is random"),
        "bitwise_and": ("not_run", "it takes no floating-point tensor on the CPU"),
        "zeros_like": ("not_run", blind_spot({})),
    }


def test_its_results_go_through_the_gate_and_the_report(project, done):
    swapped = {'"mm': '"index_add', '"index_add': '"mm'}
    text = (project.folder / "out/results.json").read_text()
    project.write("worse.json", re.sub("|".join(swapped), lambda found: swapped[found[0]], text))
    assert project.run("gate", "out", "out").returncode == 0
    assert project.run("gate", "out", "worse.json").returncode == 1
    assert project.run("report", "out", "--out", "table").returncode == 0
    assert "6 operators got a verdict" in (project.folder / "table/table.md").read_text()


def test_an_unknown_operator_gets_a_suggestion(project):
    done = project.run("sweep", "--op", "F.relu", "--out", "other")
    assert done.returncode == 2
    assert "nn.functional.relu" in done.stderr


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x, y: x.sgn() * y, id="a gradient that is held as a zero tensor"),
        pytest.param(lambda x, y: (x + y).bfloat16(), id="a result that is narrower than the cell"),
        pytest.param(lambda x, y: torch.div(x, y, rounding_mode="trunc"), id="a quotient near a whole number"),
    ],
)
def test_an_operator_conforms_to_itself(function):
    x, y = (torch.linspace(1, 9, 4096).roll(shift).view(64, 64).requires_grad_() for shift in (0, 3000))
    assert_conforms(function, function, (x, y), dtype="fp16", stress=False)


def test_a_gradient_that_is_zero_on_both_sides_of_a_clamp_may_be_rounded():
    two_observations = torch.tensor([[1.3, -4.1], [7.7, 2.2], [-3.0, 5.9]], requires_grad=True)
    assert_conforms(torch.corrcoef, torch.corrcoef, (two_observations,), dtype=["fp16", "bf16"], stress=False)
