"""The savings leave the verdicts as they are."""

from dataclasses import replace

import pytest

from conformance.matrix.load import load_matrix
from conformance.oracle.cache import Cache
from conformance.running.runner import Runner
from conformance.spec.precision import Precision

from .support import ROOT, op_named, problem_of


def test_the_last_rank_alone_finds_what_every_rank_does(lab):
    axes = {"op": "group_norm", "kernel": "torch", "dtype": "bf16", "autocast": "off", "device": "cpu", "world_size": 2}
    plan = lab.plan(load_matrix(ROOT / "matrix.yaml"), **axes)
    as_a_users = replace(plan, kernels={key: replace(each, built_in=False) for key, each in plan.kernels.items()})
    found = []
    for each in (plan, as_a_users):
        cell = (runner := Runner(each)).run(plan.cells[0])
        runner.close()
        failures = {(check, failure.profile, failure.tensor, failure.rank) for check, failure in cell.failures()}
        found.append((list(cell.profiles), set(cell.checks), failures))
        assert any("last rank" in note for note in cell.notes) == (each is plan)
    assert found[0] == found[1]


@pytest.mark.parametrize("others_follow", [True, False])
def test_a_large_reference_goes_to_disk_only_for_another_process(tmp_path, monkeypatch, others_follow):
    monkeypatch.setattr("time.process_time", lambda: 0)
    cache = Cache(tmp_path)
    cache.others_follow = others_follow
    cache.expected(problem_of(op_named("swiglu"), Precision())).require_floor()
    assert (max(file.stat().st_size for file in tmp_path.iterdir()) > 100_000) == others_follow


def test_ranks_stay_in_step_when_the_last_one_alone_runs_the_first_profile(lab, tmp_path):
    """The search for a workaround starts with the profile that failed, which here is a heavy one."""
    (cell,) = lab.stock("attention", dtype="fp32", autocast="fp16", world_size=2, engines=("fsdp2",), out=tmp_path)
    assert cell.workaround.name == "math_backend"
