"""The audit on models that were written without sight of it."""

import functools

import pytest
import torch

import conformance

from .zoo.models import FAULTY, SOUND

pytestmark = pytest.mark.filterwarnings("ignore")


def audited(factory, recipe):
    torch.manual_seed(0)
    model, args, kwargs, loss_fn = factory()
    return conformance.audit(model, args, kwargs, loss_fn=loss_fn, recipe=recipe, search=False)


@pytest.mark.parametrize("name", SOUND)
def test_no_sound_module_is_accused(name):
    for recipe in ("autocast-bf16", "fp16", "fp32"):
        result = audited(SOUND[name], recipe)
        assert [module.name for module in result.modules if module.accused] == []
        # Autocast raises in oneDNN's LSTM on some processors.
        assert all("primitive descriptor" in each.message and each.workaround for each in result.raises)
        # A module that takes a gradient through its children cannot be replayed without them.
        assert any(module.reason for module in result.modules) == (name == "input_gradient")


@functools.cache
def ranking(name):
    return audited(*FAULTY[name][:2]).modules


@pytest.mark.parametrize("name", FAULTY)
def test_the_faulty_module_ranks_first_and_no_other_is_accused(name):
    first, *others = ranking(name)
    assert (first.name, [module.name for module in others if module.accused]) == (FAULTY[name][2], [])


@pytest.mark.parametrize("name", FAULTY)
def test_the_faulty_module_is_accused_with_a_culprit_and_a_cure(name):
    first = ranking(name)[0]
    assert (first.accused, bool(first.culprits), first.cured_times_floor <= 4) == (True, True, True)


@pytest.mark.parametrize(
    ("name", "function", "caller"),
    [
        ("short_sum_in_half", "Tensor.add", "running_sum"),
        ("square_overflows", "Tensor.mul", "naive_rms"),
        ("cumsum_differences", "Tensor.cumsum", "differences"),
        ("positions_in_half", "Tensor.to", "clock"),
        ("in_container", "Tensor.add", "offset"),
        ("loss_naive_bce", "Tensor.sigmoid", "naive_bce"),
        ("bf16_inside_fp16", "Tensor.bfloat16", "<lambda>"),
        ("backward_sums_in_half", "BiasSummedInHalf.backward", "<lambda>"),
        ("backward_cancels", "GradientByDifference.backward", "<lambda>"),
    ],
)
def test_the_culprit_is_the_call_with_the_fault(name, function, caller):
    culprit = ranking(name)[0].culprits[0]
    assert (culprit.function, culprit.caller.rpartition(".")[2]) == (function, caller)
