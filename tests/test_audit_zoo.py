"""The audit on models that were written without sight of it."""

import pytest
import torch

import conformance

from .zoo.models import FAULTY, SOUND

pytestmark = pytest.mark.filterwarnings("ignore")
UNDER_THE_LIMIT = {"short_sum_in_half"}  # at 7× the floor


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


@pytest.mark.parametrize("name", FAULTY)
def test_the_faulty_module_ranks_first_and_is_the_only_one_accused(name):
    factory, recipe, faulty = FAULTY[name]
    modules = audited(factory, recipe).modules
    assert modules[0].name == faulty
    assert name in UNDER_THE_LIMIT or [module.name for module in modules if module.accused] == [faulty]
