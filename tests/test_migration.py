"""Files from before failures, skips and untimed sizes had fields."""

import gzip
import json

import pytest

from conformance.results.files import read_results, write_results

from .samples import failing_cell, results_of
from .support import ROOT

pytestmark = pytest.mark.quick


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("name", ["results-format-1.json", "results-0.2.json.gz"])
def test_an_old_file_opens_whole_and_each_failure_gets_its_kind(name, tmp_path):
    path = ROOT / "tests/fixtures" / name
    stored, results = (
        json.loads((gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes())),
        read_results(path),
    )
    write_results(results, tmp_path / "again.json")
    assert holds(json.loads((tmp_path / "again.json").read_text()), stored)
    assert read_results(tmp_path / "again.json").model_dump() == results.model_dump()
    untyped = {check for cell in results.cells for check, failure in cell.failures() if failure.kind == "other"}
    assert untyped <= {"mask", "gain", "mask_pattern", "mask_fresh", "padding", "bad_lengths"}


@pytest.fixture
def migrated(tmp_path):
    def read(**old):
        results = json.loads(results_of(failing_cell()).model_dump_json())
        del results["cells"][0]["skips"]
        results["cells"][0] |= old
        (tmp_path / "old.json").write_text(json.dumps(results))
        return read_results(tmp_path / "old.json").cells[0]

    return read


@pytest.mark.parametrize(
    ("message", "fields"),
    [
        (
            "backward with a loss scale of 8 raised ValueError: it raised X: y\nz",
            ("raised", "backward", None, "ValueError: it raised X: y\nz"),
        ),
        ("rank 1 was killed by SIGABRT, in forward", ("crash", None, "SIGABRT", "None")),
        ("the worker exited with status 7, after the kernel returned", ("crash", None, None, "None")),
        ("the worker was still running after 3 s, in forward", ("hang", None, None, "None")),
        (
            "with a, b frozen, c.grad is 9.0× the rounding floor (got 1, due 2)",
            ("wrong_values", "backward", None, "None"),
        ),
        (
            "output is not finite where it should be, or the reverse (1 of 2 elements)",
            ("not_finite", "forward", None, "None"),
        ),
        ("under no_grad, output is fp16, due bf16 or fp32", ("wrong_dtype", None, None, "None")),
        ("backward overwrites output.grad", ("overwritten", "backward", None, "None")),
        ("it drops 0 of 9 elements", ("other", None, None, "None")),
    ],
)
def test_a_failures_fields(migrated, message, fields):
    ((_, failure),) = migrated(checks={"runs": {"status": "fail", "failures": [{"message": message}]}}).failures()
    assert (failure.kind, failure.phase, failure.signal, str(failure.raised), failure.message) == (*fields, message)


def test_the_fields_of_what_was_left_out(migrated):
    skipped = [
        "profile tall",
        "check checkpoint (no (xla))",
        "profile a (forward raised TypeError: no)",
        "width=8 (ran with 64)",
    ]
    untimed = {"large forward": "a call would take about 1.0 s", "large step": "no room"}
    reason, notes = "its supports rules out device cpu", ["aten::x falls back to the CPU"]
    cell = migrated(status="unsupported", reason=reason, skipped=skipped, untimed=untimed, notes=notes)
    assert [(skip.kind, skip.name, skip.wanted, skip.refusal and skip.refusal.text) for skip in cell.skips] == [
        ("profile", "tall", None, None),
        ("check", "checkpoint", None, None),
        ("profile", "a", None, "no"),
        ("setting", "width", "8", None),
    ]
    assert [(each.kind, each.phase) for each in cell.not_timed] == [("too_slow", "forward"), ("failed", "step")]
    assert [each.message for each in (*cell.skips, *cell.not_timed)] == [*skipped, *untimed.values()]
    assert (cell.ruled_out, cell.fallbacks) == ("device", ["aten::x"])
