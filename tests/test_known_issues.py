import pytest

from conformance.errors import UsageError
from conformance.matrix.known_issues import mark_known, read_known_issues, stale_issues
from conformance.results.failure import Failure
from conformance.results.model import CheckResult

from .samples import ENVIRONMENT, failing_cell

pytestmark = pytest.mark.quick
ENTRY = "kernel: mine, op: layer_norm, reason: Why."


@pytest.fixture
def issues(project):
    def read(*fields):
        path = project.write("known.yaml", "".join(f"- {{{ENTRY}, {each}}}\n" for each in fields))
        return read_known_issues(path, ["layer_norm"], built_in=False)

    return read


@pytest.mark.parametrize(
    ("fields", "forgiven"),
    [
        ("check: backward", True),
        ("status: fail", True),
        ("check: backward, tensor: bias.grad", True),
        ("check: backward, tensor: [weight, b*], profile: tall, dtype: bf16, autocast: off, message: the floor", True),
        ("check: forward", False),
        ("status: crash", False),
        ("check: backward, tensor: weight", False),
        ("check: backward, profile: typical", False),
        ("check: backward, dtype: fp16", False),
        ("check: backward, world_size: 2", False),
        ("check: backward, message: other words", False),
    ],
)
def test_an_entry_forgives_only_what_it_names(issues, fields, forgiven):
    cell = failing_cell()
    mark_known(cell, issues(fields))
    assert (cell.status, cell.unexpected) == ("fail", not forgiven)


@pytest.mark.parametrize("message", ["", "output is fp16, due bf16"])
def test_an_entry_that_quotes_an_earlier_wording_forgives_either(issues, message):
    cell = failing_cell()
    cell.checks["backward"].failures = [
        Failure(kind="wrong_dtype", tensor="output", got="fp16", due="bf16", message=message)
    ]
    mark_known(cell, issues("check: backward, message: 'is fp16, due bf16'"))
    assert not cell.unexpected


def test_a_new_failure_beside_a_known_one_is_unexpected(issues):
    cell = failing_cell()
    cell.checks["dtype"] = CheckResult(status="fail", failures=[Failure(message="output is fp16")])
    mark_known(cell, issues("check: backward"))
    assert cell.unexpected


@pytest.mark.parametrize(
    ("fields", "forgiven"), [("check: runs", False), ("status: timeout", False), ("status: crash", True)]
)
def test_a_crash_is_forgiven_only_by_name(issues, fields, forgiven):
    crashed = CheckResult(status="fail", failures=[Failure(message="SIGABRT", fatal=True)])
    cell = failing_cell(status="crash", checks={"runs": crashed})
    mark_known(cell, issues(fields))
    assert cell.unexpected != forgiven


@pytest.mark.parametrize(
    ("when", "holds"),
    [
        ("torch: '>=2.10'", True),
        ("torch: '<2.10'", False),
        ("triton: '>=1'", False),
        ("cpu_capability: [avx2, avx512], native_bf16: false", True),
        ("native_fp16: true", False),
        ("gpu: H100", False),
    ],
)
def test_conditions(issues, when, holds):
    assert issues(f"check: runs, when: {{{when}}}")[0].holds_in(ENVIRONMENT) == holds


def test_stale_means_that_its_cells_ran_without_the_failure(issues):
    used, stale, not_run = issues("check: backward", "check: forward", "check: forward, device: cuda")
    cells = [failing_cell(), failing_cell(device="cuda", status="not_run", checks={})]
    assert stale_issues([used, stale, not_run], cells) == [stale]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("dtype: bf16", "needs 'check' or 'status'"),
        ("chekc: runs", "did you mean 'check'?"),
        ("check: runs, when: {torch: 2.9}", "is not a version range"),
        ("check: runs, when: {cpu_capabilty: AVX2}", "did you mean 'cpu_capability'?"),
    ],
)
def test_bad_entries_name_their_line(issues, fields, expected):
    with pytest.raises(UsageError, match=r"known\.yaml:2") as raised:
        issues("check: runs", fields)
    assert expected in str(raised.value)
