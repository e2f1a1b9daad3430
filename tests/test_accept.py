import pytest
import yaml

from conformance.cli.main import main
from conformance.matrix.known_issues import mark_known
from conformance.matrix.load import load_matrix
from conformance.results.failure import Failure
from conformance.results.files import write_results

from .samples import HOSTILE, failing_cell, raising_cell, results_of

pytestmark = pytest.mark.quick
MATRIX = "# Mine.\nkernels: [{name: mine, op: layer_norm, target: 'torch:relu'}]"
OLD = "{kernel: mine, op: layer_norm, check: dtype, reason: Old.}"


def failures():
    return [
        failing_cell(),
        failing_cell(autocast="fp16"),
        failing_cell(dtype="fp16"),
        raising_cell(f"no kernel for 0x7f {HOSTILE}", dtype="fp32"),
    ]


@pytest.fixture
def accept(project, monkeypatch):
    monkeypatch.chdir(project.folder)

    def run(**fields):
        write_results(results_of(*failures(), **fields), project.folder / "reports/latest/results.json")
        return main(["accept"])

    return run


def forgiven(project, cell):
    mark_known(cell, load_matrix(project.folder / "matrix.yaml").known_issues)
    return not cell.unexpected


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"# Kept\n",
        b"[] # Kept",
        f"[{OLD}] # Kept\n".encode(),
        f"- {OLD} # Kept".encode(),
        f"---\n  - {OLD}\n# Kept\n...\n".encode(),
        f"\ufeff# Kept\r\n- {OLD}\r\n".encode(),
        f"# Kept\n- {OLD}\n".encode("utf-16"),
    ],
)
def test_the_file_keeps_every_byte_and_forgives_just_these_failures(project, accept, content):
    project.write("matrix.yaml", f"{MATRIX}\nknown_issues: known.yaml")
    file = project.folder / "known.yaml"
    file.write_bytes(content)
    assert accept() == 0
    edited = file.read_bytes()
    remaining = iter(edited)
    assert all(byte in remaining for byte in content)
    assert all(forgiven(project, cell) for cell in failures())
    for other in (failing_cell(dtype="fp16", autocast="fp16"), raising_cell("another error", dtype="fp32")):
        assert not forgiven(project, other)
    assert (accept(), file.read_bytes()) == (0, edited)


def test_a_matrix_without_known_issues_gets_the_key(project, accept):
    matrix = project.write("matrix.yaml", MATRIX)
    assert accept() == 0
    assert matrix.read_text() == f"{MATRIX}\nknown_issues: known_issues.yaml\n"
    assert forgiven(project, failing_cell())


@pytest.mark.parametrize(("matrix", "fields"), [(MATRIX, {"complete": False}), ("ops: lstm", {})])
def test_unfinished_or_foreign_results_are_refused(project, accept, matrix, fields):
    project.write("matrix.yaml", matrix)
    assert accept(**fields) == 2
    assert not (project.folder / "known_issues.yaml").exists()


def accepted(project, *cells):
    project.write("matrix.yaml", f"{MATRIX}\nknown_issues: known.yaml")
    write_results(results_of(*cells), project.folder / "results.json")
    assert main(["accept", str(project.folder), f"--matrix={project.folder}/matrix.yaml"]) == 0
    assert all(forgiven(project, cell) for cell in cells)
    return yaml.safe_load((project.folder / "known.yaml").read_text())


@pytest.mark.parametrize(
    ("text", "again", "other"),
    [
        ("[enforce fail at a.cpp:7] too wide", "[enforce fail at a.cpp:9] too wide", "[another] fault"),
        ("0 is no width", "1 is no width", "0 is no height"),
        ("expected 3 dimensions", "expected 2 dimensions", "expected a contiguous tensor"),
        ("", "", "anything"),
    ],
)
def test_an_error_is_forgiven_by_all_its_words(project, text, again, other):
    accepted(project, raising_cell(text))
    assert (forgiven(project, raising_cell(again)), forgiven(project, raising_cell(other))) == (True, False)


def wrong(dtype, *places):
    cell = failing_cell(dtype=dtype, checks={})
    for check, tensor, profiles in places:
        for profile in profiles.split():
            cell.add_failure(check, Failure(kind="wrong_values", tensor=tensor, profile=profile))
    return cell


def test_one_fault_gets_one_entry_although_it_shows_unevenly(project):
    cells = [
        wrong(
            "fp32", ("forward", "output", "a b c d"), ("backward", "input", "a b c"), ("backward", "weight", "a b d")
        ),
        wrong("bf16", ("forward", "output", "a b"), ("backward", "input", "a b")),
    ]
    (entry,) = accepted(project, *cells)
    assert (entry["check"], entry["profile"]) == (["forward", "backward"], ["a", "b", "c", "d"])


def test_unrelated_faults_do_not_forgive_each_other(project):
    everywhere, sums = ("forward", "output", "a b tall"), ("backward", "bias", "tall")
    assert len(accepted(project, wrong("bf16", everywhere, sums), wrong("fp16", ("backward", "bias", "large")))) == 3
    for other in (wrong("bf16", ("backward", "bias", "a")), wrong("fp16", sums), wrong("fp16", everywhere)):
        assert not forgiven(project, other)
