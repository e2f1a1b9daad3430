"""The savings leave the verdicts as they are."""

import contextlib
from dataclasses import replace

import pytest

from conformance.matrix.load import load_matrix, matrix_of_targets
from conformance.oracle.cache import Cache
from conformance.running.runner import Runner
from conformance.running.sharing import Examiner
from conformance.spec.precision import Precision

from .support import ROOT, op_named, problem_of


def run_twice(lab, **axes):
    """As built-in kernels, whose cells share work, and as a user's, whose cells do not."""
    plan = lab.plan(load_matrix(ROOT / "matrix.yaml"), kernel="torch", device="cpu", **axes)
    as_a_users = replace(plan, kernels={key: replace(each, built_in=False) for key, each in plan.kernels.items()})
    for each in (plan, as_a_users):
        with contextlib.closing(Runner(each)) as runner:
            yield runner.run(plan.cells[0])


def outcome(cell):
    return set(cell.profiles), set(cell.checks), {(check, each.profile, each.tensor) for check, each in cell.failures()}


@pytest.mark.parametrize(
    ("axes", "note"),
    [({"autocast": "off", "world_size": 2}, "one rank ran"), ({"autocast": "fp16", "world_size": 1}, "seen to change")],
)
def test_a_cell_that_shares_work_finds_what_it_would_alone(lab, axes, note):
    shared, alone = run_twice(lab, op="group_norm", dtype="bf16", **axes)
    assert [any(note in each for each in cell.notes) for cell in (shared, alone)] == [True, False]
    assert shared.failing
    assert outcome(shared) == outcome(alone)


def test_a_cell_that_autocast_changes_is_judged_by_itself(lab):
    (cell,) = lab.stock("linear", dtype="fp32", autocast="bf16", world_size=1)
    assert not any("seen to change" in each for each in cell.notes)
    assert next(iter(cell.profiles.values())).dtypes.outputs == {"output": "bf16"}


def test_a_bisection_does_not_ask_again_whether_autocast_matters(lab, monkeypatch, tmp_path):
    asked, ask = [], Examiner._ask
    monkeypatch.setattr(Examiner, "_ask", lambda self, *it: asked.append(it) or ask(self, *it))
    (cell,) = lab.stock("embedding", dtype="bf16", autocast="bf16", out=tmp_path)
    assert any(each.starts_at for _, each in cell.failures())
    assert len([job for handler, job in asked if handler == "ignores_autocast" and not job.config.remedy]) == 1


@pytest.mark.parametrize("fault", ["rank == 1", "rank == 1 and x.numel() > 100_000"], ids=["small", "large"])
def test_shared_work_still_shows_a_fault_off_rank_0(lab, project, fault):
    target = project.norm(f"if {fault}: y = y.flip(-1)")
    plan = lab.plan(
        matrix_of_targets("layer_norm", [target], None, None), dtype="fp32", autocast="off", device="cpu", world_size=2
    )
    plan = replace(plan, kernels={key: replace(each, built_in=True) for key, each in plan.kernels.items()})
    with contextlib.closing(Runner(plan)) as runner:
        cell = runner.run(plan.cells[0])
    assert any("one rank ran" in each for each in cell.notes)
    assert {each.rank for _, each in cell.failures()} == {1}


@pytest.mark.parametrize("others_follow", [True, False])
def test_a_large_reference_goes_to_disk_only_for_another_process(tmp_path, monkeypatch, others_follow):
    monkeypatch.setattr("time.process_time", lambda: 0)
    cache = Cache(tmp_path)
    cache.others_follow = others_follow
    cache.expected(problem_of(op_named("swiglu"), Precision())).require_floor()
    assert any(file.stat().st_size > 100_000 for file in tmp_path.rglob("*.val")) == others_follow


def test_two_ranks_find_a_workaround_for_a_heavy_profile(lab, tmp_path):
    """The search for a workaround starts with the profile that failed, which here is a heavy one."""
    (cell,) = lab.stock("attention", dtype="fp32", autocast="fp16", world_size=2, engines=("fsdp2",), out=tmp_path)
    assert cell.workaround.name == "math_backend"
