"""The calls that the audit blames within a module, its cures for them, and loops that keep their state in half."""

import copy
import inspect
import json

import pytest
import torch
from torch import nn

import conformance
from conformance.results.audit import AuditRecord

from .outside_models import causal_lm, keep_mamba_state_in_half
from .test_audit import accused, around
from .test_audit_advice import printed_code
from .test_audit_answers import known

pytestmark = pytest.mark.filterwarnings("ignore")


def blamed(module):
    return [(each.function, each.caller.rpartition(".")[2]) for each in module.culprits]


@pytest.mark.parametrize("seed", [0, 1, 2, 3])
def test_the_half_softmax_of_a_balancing_loss_is_named_whether_accused_or_not(seed):
    torch.manual_seed(seed)
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model, batch = causal_lm("qwen2_moe", 256, shared_expert_intermediate_size=32, output_router_logits=True, **experts)
    result = conformance.audit(model, (), batch, seed=seed)
    first = result.modules[0]
    assert (first.name, blamed(first)) == ("", [("torch.nn.functional.softmax", "load_balancing_loss_func")])
    assert (first.cured_times_floor < 1, result.error.within(result.budget)) == (True, True)
    assert (result.cured_error is not None, "def safely" in str(result)) == (first.accused, first.accused)
    assert "load_balancing_loss_func (transformers/models/qwen2_moe/modeling_qwen2_moe.py:" in str(result)


def cancelling(x):
    x = x.tanh()
    shifted = x + 16
    return (shifted - 16) @ torch.eye(32, dtype=x.dtype)


@pytest.mark.parametrize("recipe", ["autocast-bf16", "bf16"])
def test_the_printed_cure_does_what_was_measured(recipe, tmp_path):
    model, (x,) = around(cancelling, nn.Linear(32, 32), cancelling)
    result = conformance.audit(model, (x,), recipe=recipe, budget=1)
    line = inspect.getsourcelines(cancelling)[1] + 2
    places = [[each.location.rpartition("/")[2] for each in module.culprits] for module in result.modules[:3]]
    assert places == [[f"test_audit_blame.py:{line}"]] * 2 + [[]]
    expected = model(x)
    exec(printed_code(result), {"model": model if "autocast" in recipe else model.bfloat16()})
    with torch.autocast("cpu", enabled="autocast" in recipe):
        got = copy.deepcopy(model)(x if "autocast" in recipe else x.bfloat16())
    assert ((got - expected).norm() / expected.norm()).item() == pytest.approx(result.cured_error.output, rel=0.001)
    assert result.cured_error.output < result.error.output / 4
    result.write(tmp_path)
    assert f"test_audit_blame.py:{line}" in (tmp_path / "audit.html").read_text()


def test_a_flipped_choice_does_not_hide_a_fault_beside_it():
    def routing(x):
        return ((x + 8) - 8) * torch.zeros_like(x).scatter(1, x.topk(16).indices, 1).roll(1, 1)

    model, _ = around(routing)
    assert accused(conformance.audit(model, torch.randn(512, 32), recipe="bf16", search=False)) == ["1"]


def test_a_file_without_the_fields_of_blame_still_opens():
    written = json.loads(conformance.audit(*around(cancelling), search=False).model_dump_json())
    del written["cured_error"]
    for module in written["modules"]:
        del module["culprits"], module["cured_times_floor"], module["half_state"]
    assert AuditRecord.model_validate(written).modules[0].culprits == []


def decaying(scan, state, x):
    return (scan.logit.float().sigmoid() * state + x).to(state.dtype)


def forgetting(scan, state, x):
    return (0.3 * state.float() + x).to(state.dtype)


def in_place(scan, state, x):
    return state.add_(x)


def through_a_child(scan, state, x):
    return scan.cell(state, x)


class Cell(nn.Module):
    def forward(self, state, x):
        return (0.99 * state.float() + x).to(state.dtype)


class Scan(nn.Module):
    def __init__(self, step, dtype):
        """With None for `dtype`, the state has the input's."""
        super().__init__()
        self.step, self.dtype, self.cell = step, dtype, Cell()
        self.logit = nn.Parameter(torch.linspace(1, 5, 32))

    def forward(self, x):
        state, states = torch.zeros_like(x[0], dtype=self.dtype), []
        for row in x.unbind():
            state = self.step(self, state, row)
            states.append(state.to(x.dtype, copy=True))
        return torch.stack(states)


def scanned(step, dtype, recipe):
    model, _ = around(Scan(step, dtype))
    return conformance.audit(model, torch.randn(96, 2, 32), recipe=recipe, search=False)


@pytest.mark.parametrize(
    ("step", "dtype", "recipe", "culprit"),
    [
        (decaying, None, "bf16", ("Tensor.to", "decaying")),
        (decaying, None, "autocast-bf16", ("Tensor.to", "decaying")),
        (decaying, torch.bfloat16, "autocast-bf16", ("Tensor.to", "decaying")),  # the fp32 run has the fault too
        (in_place, None, "bf16", ("Tensor.add_", "in_place")),
        (through_a_child, None, "autocast-bf16", ("Tensor.to", "forward")),
    ],
)
def test_a_state_in_half_is_accused_and_its_twin_in_fp32_is_not(step, dtype, recipe, culprit):
    result = scanned(step, dtype, recipe)
    first = result.modules[0]
    assert (accused(result), first.half_state.steps, blamed(first)[0]) == (["1"], 96, culprit)
    assert (first.cured_times_floor < 2, "keeps its state in bf16 over 96 steps" in str(result)) == (True, True)
    assert accused(scanned(step, torch.float32, recipe)) == []


def test_a_state_that_soon_forgets_its_roundings_is_sound():
    assert accused(scanned(forgetting, torch.bfloat16, "bf16")) == []


@pytest.mark.parametrize(("recipe", "planted"), [("bf16", True), ("autocast-bf16", False)])
def test_mambas_scan_is_accused_only_with_its_state_in_half(recipe, planted, monkeypatch):
    if planted:
        keep_mamba_state_in_half(monkeypatch.setattr)
    torch.manual_seed(0)
    model, batch = causal_lm("mamba", 384, num_hidden_layers=1, hidden_size=8, state_size=2)
    result = conformance.audit(model, (), batch, recipe=recipe, search=False)
    assert accused(result) == ["backbone.layers.0.mixer"] * planted
    assert blamed(result.modules[0]) == [("Tensor.to", "mamba_selective_scan")] * planted
    assert known(result) == []  # the mixer's convolution has one, and is not at fault
