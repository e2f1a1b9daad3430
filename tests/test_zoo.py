"""Every planted fault fails the check meant for it, and sound kernels pass."""

import pytest

from conformance import cases

from .support import ROOT, failed_checks, messages
from .zoo.registry import specimens

FAULTY = [each for each in specimens() if each.check]
SOUND = [each for each in specimens() if not each.check]
ONE_SOUND_PER_OP = {each.op: each for each in SOUND}.values()
ON_BOTH_WORLD_SIZES = ("dropout", "layer_norm", "lstm", "lstm_cell", "rnnt_loss")


def test_every_op_has_both_kinds():
    assert {each.op for each in FAULTY} == {each.op for each in SOUND} == set(cases.op_names())


@pytest.mark.parametrize("kernel", FAULTY, ids=lambda each: each.id)
def test_a_planted_fault_fails_its_check(lab, kernel):
    result = lab.cell(kernel.op, kernel.target, **kernel.cell)
    assert kernel.check in failed_checks(result), messages(result)


@pytest.mark.parametrize("kernel", SOUND, ids=lambda each: each.id)
def test_a_sound_kernel_passes(lab, kernel):
    """One kernel of each op runs every dtype and autocast mode, and the others a share. `nox -s score` runs more."""
    share = slice(SOUND.index(kernel) % 15, None, 15)
    if kernel in ONE_SOUND_PER_OP:
        share = slice(None, None, 1 if kernel.op in ON_BOTH_WORLD_SIZES else 2)
    results = lab.cells(kernel.op, kernel.target, share=share)
    assert results
    assert {result.id: messages(result) or result.reason for result in results if result.status != "pass"} == {}


def test_the_score_runs(project):
    done = project.run("--op=mse_loss", "--seeds=1", "--fault-seeds=1", module="tests.score", cwd=ROOT)
    (row,) = (line for line in done.stdout.splitlines() if line.startswith("| amp-conformance"))
    faults, sound = (sum(each.op == "mse_loss" for each in kernels) for kernels in (FAULTY, SOUND))
    assert [text.strip() for text in row.split("|")[2:4]] == [f"{faults} of {faults} (100%)", f"0 of {sound} (0%)"]
    assert done.returncode == 0, done.stderr
