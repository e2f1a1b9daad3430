"""What the table and the gate make of timings."""

import pytest

from conformance.cli.main import main
from conformance.errors import UsageError
from conformance.gate.compare import compare
from conformance.report import speed
from conformance.report.exports import as_markdown
from conformance.report.table import Table
from conformance.results.failure import Untimed
from conformance.results.files import write_results
from conformance.results.merge import merge

from .samples import ENVIRONMENT, failing_cell, passing_cell, results_of, reworded, timing

pytestmark = pytest.mark.quick
PLACES = [(size, phase) for size in ("small", "typical", "large") for phase in ("forward", "forward+backward")]


def timed(slowdowns, scale=1.0, **fields):
    """`scale` is how slow the whole machine is."""
    timings = [timing(2 / slowdown, *place, **fields) for slowdown, place in zip(slowdowns, PLACES, strict=False)]
    for each in timings:
        each.seconds, each.control_seconds = (
            [scale * s for s in side] for side in (each.seconds, each.control_seconds)
        )
        each.median *= scale
    return results_of(passing_cell(timings=timings))


def test_a_kernel_that_fails_is_never_the_best():
    fast = failing_cell(kernel="fast", timings=[timing(9)], known=[{"reason": "Why."}])
    table = Table(
        [results_of(fast, passing_cell(kernel="slow", timings=[timing(0.5)]), passing_cell(timings=[timing(2)]))]
    )
    (at_size,) = speed.speeds_of(table)[0].sizes
    assert ([each.entry.cell.kernel for each in at_size.rows], at_size.best) == (
        ["mine", "slow", "fast"],
        at_size.rows[0],
    )
    assert [line.split()[1] for line in as_markdown(table).splitlines() if line.endswith("best |")] == ["mine"]
    assert speed.speeds_of(Table([results_of(fast)]))[0].typical.best is None


def test_a_run_and_a_benchmark_of_the_same_cell_are_joined():
    advised, benched = failing_cell(repro="repro/a.py"), failing_cell(timings=[timing(2)])
    for cells in ((advised, benched), (benched, advised)):
        (joined,) = merge({str(index): results_of(cell) for index, cell in enumerate(cells)})
        assert (joined.cells[0].repro, len(joined.cells[0].timings)) == ("repro/a.py", 1)


@pytest.mark.parametrize(
    ("new", "fires"),
    [
        (timed([1.3] * 6), True),
        (timed([1, 1.3] * 3), True),
        (timed([1, 1, 1, 1, 1, 1.5]), False),
        (timed([1, 1, 1, 1, 1, 2]), True),
        (timed([1.3]), True),
        (timed([1] * 6, scale=3), False),
        (timed([1.1] * 6), False),
        (timed([0.5] * 6), False),
        (timed([1.25, 1, 1.25, 1, 1, 1]), False),
        (timed([1.3] * 6, noise=0.4), False),
    ],
)
def test_the_gate_on_speed(new, fires):
    assert [change.kind for change in compare(timed([1] * 6), new).changes] == ["slower"] * fires


def test_two_timings_of_one_cell_are_not_joined():
    with pytest.raises(UsageError, match="both time"):
        merge({"before": timed([1]), "after": timed([2])})


def test_the_gate_refuses_other_threads():
    with pytest.raises(UsageError, match="--threads 1 and NEW with 2"):
        compare(timed([1]), timed([1], threads=2))


@pytest.mark.parametrize(
    ("kind", "reason", "kinds"),
    [
        ("failed", "no room", ["coverage_lost"]),
        ("too_slow", "a call would take about 1.0 s; --size large times it even so", []),
    ],
)
def test_a_size_that_is_no_longer_timed_is_shown_and_may_fail_the_gate(kind, reason, kinds):
    new, why = timed([1] * 4), {"kind": kind, "reason": "no room", "expected_seconds": 1}
    new.cells[0].not_timed = [Untimed(size=size, phase=phase, **why) for size, phase in PLACES[4:]]
    for run in (new, reworded(new)):
        assert [change.kind for change in compare(timed([1] * 6), run).changes] == kinds
    ((_, _, below),) = speed.as_text(new)
    assert f"Not timed at large, mine in bf16: {reason}" in below


def test_among_many_cells_one_must_be_slower_by_more_than_a_whole_kernel():
    def matrix(slow):
        settings = [
            {"kernel": f"k{number}", "dtype": dtype} for number in range(30) for dtype in ("fp32", "fp16", "bf16")
        ]
        return results_of(
            *(passing_cell(timings=timed([slow(**each)] * 6).cells[0].timings, **each) for each in settings)
        )

    def caught(slow):
        return [
            (change.cell.kernel, change.cell.dtype) for change in compare(matrix(lambda **_: 1), matrix(slow)).changes
        ]

    assert caught(lambda kernel, dtype: 1.3 if kernel == "k3" else 1) == [
        ("k3", "fp32"),
        ("k3", "fp16"),
        ("k3", "bf16"),
    ]
    assert caught(lambda kernel, dtype: 1.3 if (kernel, dtype) == ("k3", "bf16") else 1) == []
    assert caught(lambda kernel, dtype: 1.6 if (kernel, dtype) == ("k3", "bf16") else 1) == [("k3", "bf16")]


@pytest.mark.parametrize(
    ("new", "note"),
    [
        (timed([]), "NEW has no timings"),
        (timed([1]), "For 5 more of BASE's"),
        (timed([3] * 6).model_copy(update={"environment": ENVIRONMENT.model_copy(update={"cpu": "X"})}), "one machine"),
    ],
)
def test_the_gate_says_what_it_did_not_compare(new, note):
    comparison = compare(timed([1] * 6), new)
    assert comparison.passes
    assert note in " ".join(comparison.notes)


@pytest.mark.parametrize(
    ("flags", "status"),
    [([], 1), (["--slowdown=1.4"], 0), (["--slowdown=inf"], 0), (["--slowdown=1"], 2), (["--allow=a"], 0)],
)
def test_a_slowdown_can_be_tolerated_or_approved(project, monkeypatch, flags, status):
    monkeypatch.chdir(project.folder)
    project.write("a", "- {op: layer_norm, change: slower}")
    write_results(timed([1] * 6), project.folder / "base.json")
    write_results(timed([1.3] * 6), project.folder / "new.json")
    assert main(["gate", "base.json", "new.json", *flags]) == status
