"""Every planted fault fails the check meant for it, and sound kernels pass."""

import pytest

from conformance import cases
from conformance.checking import checks

from .support import ROOT, failed_checks, in_turn, light_profiles_of, messages, op_named, profile_that_catches
from .zoo.registry import specimens

FAULTY = [each for each in specimens() if each.check]
SOUND = [each for each in specimens() if not each.check]
ONE_SOUND_PER_OP = {each.op: each for each in SOUND if not each.products}.values()


def test_every_op_has_both_kinds():
    assert {each.op for each in FAULTY} == {each.op for each in SOUND} == set(cases.op_names())


@pytest.mark.parametrize("kernel", FAULTY, ids=lambda each: each.id)
def test_a_planted_fault_fails_its_check(lab, kernel):
    if kernel.world_size == 1:
        assert profile_that_catches(kernel)
    else:
        supports = None if op_named(kernel.op).shards else light_profiles_of(kernel.op)
        result = lab.cell(kernel.op, kernel.target, supports, **kernel.cell)
        assert kernel.check in failed_checks(result), messages(result)


def not_passed(results):
    assert results
    return {result.id: messages(result) or result.reason for result in results if result.status != "pass"}


@pytest.mark.parametrize("kernel", SOUND, ids=lambda each: each.id)
@pytest.mark.thorough
def test_a_sound_kernel_passes(lab, kernel):
    """In one cell each, and on the heavy profiles once for each op. `nox -s score` runs them all."""
    share = slice(place := 7 * SOUND.index(kernel) % 9, place + 1)
    world_size = 3 if op_named(kernel.op).shards else 1 if SOUND.index(kernel) % 5 else 2
    supports = None if kernel in ONE_SOUND_PER_OP else light_profiles_of(kernel.op)
    results = lab.cells(kernel.op, kernel.target, supports, kernel.products, share=share, world_size=world_size)
    assert not_passed(results) == {}


@pytest.mark.parametrize("kernel", ONE_SOUND_PER_OP, ids=lambda each: each.id)
@pytest.mark.parametrize("third", in_turn(range(3), 3))
def test_a_sound_kernel_passes_the_light_profiles_in_every_precision(lab, kernel, third):
    share = slice((third + SOUND.index(kernel)) % 3, None, 3)
    first_runs = light_profiles_of(kernel.op) | {"skip_checks": [*list(checks.GENERAL)[5:], *checks.ACROSS_CALLS]}
    assert not_passed(lab.cells(kernel.op, kernel.target, first_runs, share=share, world_size=1)) == {}


@pytest.mark.thorough
def test_the_score_runs(project):
    done = project.run("--op=mse_loss", "--seeds=1", "--fault-seeds=1", module="tests.score", cwd=ROOT)
    (row,) = (line for line in done.stdout.splitlines() if line.startswith("| amp-conformance"))
    faults, sound = (sum(each.op == "mse_loss" for each in kernels) for kernels in (FAULTY, SOUND))
    assert [text.strip() for text in row.split("|")[2:4]] == [f"{faults} of {faults} (100%)", f"0 of {sound} (0%)"]
    assert done.returncode == 0, done.stderr
