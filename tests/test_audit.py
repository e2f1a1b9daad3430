"""`conformance.audit`: what it says of errors, and that it leaves no trace."""

import copy
import dataclasses
import json
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import conformance

from .outside_models import PLACES, plant


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(*middle, width=32):
    """The modules of `middle` are named from "1"."""
    torch.manual_seed(0)
    layers = [each if isinstance(each, nn.Module) else Lambda(each) for each in middle]
    return nn.Sequential(nn.Linear(width, width), *layers, nn.Linear(width, width)), (torch.randn(16, width),)


def accused(result):
    return [module.name for module in result.modules if module.accused]


def applied(code, name):
    exec(code, namespace := {})
    return namespace[name]


@pytest.mark.parametrize("factory", PLACES)
@pytest.mark.parametrize("recipe", ["autocast-bf16", "autocast-fp16", "bf16", "fp16-fp32-norms", "fp32"])
def test_no_layer_of_an_outside_model_is_accused(factory, recipe):
    torch.manual_seed(0)
    model, args, kwargs, loss_fn = factory()
    result = conformance.audit(model, args, kwargs, loss_fn=loss_fn, recipe=recipe)
    result.assert_ok()
    assert {module.verdict for module in result.modules} == {"sound"}


@pytest.mark.parametrize(("factory", "place"), [(factory, place) for factory in PLACES for place in PLACES[factory]])
@pytest.mark.parametrize("in_backward", [False, True])
def test_a_planted_fault_ranks_first_and_alone(factory, place, in_backward):
    torch.manual_seed(0)
    model, args, kwargs, loss_fn = factory()
    plant(model, place, in_backward)
    result = conformance.audit(model, args, kwargs, loss_fn=loss_fn, search=False)
    assert (result.modules[0].name, accused(result)) == (place, [place])
    assert result.modules[0].tensor.endswith(".grad") or not in_backward
    with pytest.raises(AssertionError, match=f"{place} is accused"):
        result.assert_ok()


def test_a_fault_in_a_containers_hook_is_its_own():
    class Block(nn.Sequential):
        def forward(self, x):
            (y := super().forward(x)).register_hook(lambda gradient: (gradient + 0.5) - 0.5)
            return y

    assert accused(conformance.audit(*around(Block(nn.Tanh())), search=False)) == ["1"]


def test_the_dtype_flow_and_the_cells():
    result = conformance.audit(*around(nn.LayerNorm(32)), recipe="bf16-fp32-norms")
    (norm,) = (module for module in result.modules if module.name == "1")
    assert norm.dtypes.model_dump() == {
        **{name: ["bf16"] for name in ("inputs", "outputs", "output_gradients", "input_gradients")},
        **{name: ["fp32"] for name in ("parameters", "parameter_gradients")},
    }
    (cell,) = (cell for cell in result.cells if [cell.id] == norm.cells == ["layer_norm-torch-bf16+fp32-off-cpu-1"])
    assert "--dtype bf16+fp32" in cell.command


class Product(torch.autograd.Function):
    """It lacks custom_fwd and custom_bwd, so its backward meets two dtypes."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.saved_tensors[0].T, None


class Projection(nn.Linear):
    def forward(self, x):
        return Product.apply(x, self.weight)


def half_only(x):
    assert x.dtype == torch.bfloat16, "bf16 only"
    return x.tanh()


@pytest.mark.parametrize(
    ("middle", "loss_fn", "recipe", "expected"),
    [
        (lambda x: x @ torch.eye(32), None, "bf16", ("bf16", "forward", "1", "Tensor.matmul", "cast_parameters")),
        (
            Projection(32, 32),
            None,
            "autocast-bf16",
            ("autocast-bf16", "backward", "1", "ProductBackward", "cast_parameters"),
        ),
        (
            nn.Tanh(),
            lambda y: y[0].dot(torch.ones(32)),
            "fp16",
            ("fp16", "forward", "(loss)", "Tensor.dot", "cast_parameters"),
        ),
        (half_only, None, "fp32", ("fp32", "forward", "1", None, "half")),
    ],
)
def test_where_it_raises_and_what_gets_it_through(middle, loss_fn, recipe, expected):
    result = conformance.audit(*around(middle), loss_fn=loss_fn, recipe=recipe)
    (found,) = result.raises
    assert (found.recipe, found.phase, found.module, found.function, found.workaround.name) == expected
    assert "fp32" in found.dtypes
    assert len(found.dtypes) == (1 if found.recipe == "fp32" else 2)
    assert (result.ok, result.error.within(0.05)) == (False, True)


def test_a_model_that_never_runs_gets_no_workaround_and_no_verdicts():
    result = conformance.audit(*around(nn.Linear(7, 32)))
    assert [(each.recipe, each.module, each.workaround) for each in result.raises] == [("fp32", "1", None)]
    assert (result.ok, result.error, accused(result)) == (False, None, [])


def test_the_first_inf_is_named_and_those_after_it_are_not_blamed():
    result = conformance.audit(
        *around(nn.Tanh(), lambda x: (16 * x).exp(), lambda x: 3 * x, torch.log1p), recipe="fp16"
    )
    assert (result.not_finite.module, result.not_finite.kind, result.not_finite.reaches_result) == ("2", "inf", True)
    assert (accused(result), result.modules[0].verdict, result.error.output) == (["2"], "overflows", None)


def test_the_first_nan_in_backward():
    result = conformance.audit(*around(lambda x: (x.relu() + 1e-8).sqrt() + (0 * x + 1e-8).sqrt()), recipe="fp16")
    assert (result.not_finite.module, result.not_finite.phase, accused(result)) == ("1", "backward", ["1"])


def test_underflow_with_and_without_a_loss_scale():
    result = conformance.audit(*around(), loss_fn=lambda y: 1e-6 * y.float().square().mean(), recipe="autocast-fp16")
    assert result.underflow.unscaled > 0.9
    assert (result.underflow.scaled < 0.01, result.underflow.loss_scale, result.ok) == (True, 65536, True)


@pytest.mark.parametrize("recipe", ["autocast-bf16", "bf16", "bf16-fp32-norms"])
def test_the_code_for_the_modules_to_keep_does_what_was_measured(recipe, capsys):
    def lossy(x):
        return (x + 64) - 64

    model, (x,) = around(lossy, nn.LayerNorm(32), nn.Linear(32, 32), nn.Tanh(), lossy)
    result = conformance.audit(model, (x,), recipe=recipe, budget=0.02)
    assert result.keep_in_fp32.modules == ["1", "5"]
    assert "Search, run 2" in capsys.readouterr().err
    truth, kept = model(x), applied(result.keep_in_fp32.code, "keep_in_fp32")(model)
    with torch.autocast("cpu", enabled="autocast" in recipe):
        got = kept(x if "autocast" in recipe else x.bfloat16())
    assert ((got - truth).norm() / truth.norm()).item() == pytest.approx(result.keep_in_fp32.error.output, rel=0.001)


@pytest.mark.parametrize("recipe", ["autocast-bf16", "bf16"])
def test_it_says_when_no_set_will_do(recipe):
    result = conformance.audit(*around(nn.Tanh()), recipe=recipe, budget=1e-6)
    assert (result.keep_in_fp32.found, result.keep_in_fp32.code) == (False, None)
    assert "No set" in str(result)


@dataclasses.dataclass
class Batch:
    ids: torch.Tensor
    extras: dict


class Awkward(nn.Module):
    """Tied weights, a module called many times, in-place ops, dropout, state, and nested inputs and outputs."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, 32, max_norm=3), nn.Linear(32, 20, bias=False)
        self.head.weight = self.embedding.weight
        self.again, self.norm, self.lstm = nn.Linear(32, 32), nn.BatchNorm1d(32), nn.LSTM(32, 32, 2, dropout=0.5)
        self.relu, self.dropout = nn.ReLU(inplace=True), nn.Dropout(0.5, inplace=True)
        self.history, self.count, self.fail = [], torch.zeros(()), False

    def forward(self, batch, *, times):
        x = self.embedding(batch.ids) + batch.extras["shift"][0].add_(1)
        for _ in range(times):
            x = self.dropout(self.again(x)).tanh()
        x = torch.utils.checkpoint.checkpoint(self.norm, x, use_reentrant=False)
        x = x * (torch.rand_like(x) > 0.3) + random.random() + numpy.random.rand() + 3
        self.relu(x)
        self.history.append(self.count.add_(1).item())
        if self.fail:
            raise self.fail
        return {"logits": [self.head(x)], "state": (self.lstm(x)[0], None)}


@pytest.mark.parametrize("recipe", ["autocast-bf16", "bf16", "fp32"])
@pytest.mark.parametrize("fail", [None, RuntimeError("no"), KeyboardInterrupt()])
def test_an_awkward_model_is_audited_and_left_as_it_was(recipe, fail):
    def generators():
        return torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()

    def state():
        tensors = [*model.state_dict().values(), model.count, model.again.weight.grad, batch.extras["shift"][0]]
        attributes = [{name: id(value) for name, value in vars(each).items()} for each in model.modules()]
        held = [id(each) for each in (*model.parameters(), *model.buffers())], model.head.weight.grad
        return [each.tolist() for each in tensors], attributes, held, copy.copy(model.history), generators()

    torch.manual_seed(0)
    model, batch = Awkward(), Batch(torch.randint(20, (24,)), {"shift": [torch.randn(32)]})
    model.fail, model.again.weight.grad = fail, torch.ones(32, 32)
    before = state()
    try:
        with torch.no_grad():
            result = conformance.audit(model, batch, {"times": 3}, recipe=recipe, budget=0.1)
    except KeyboardInterrupt:
        result = None
    assert state() == before
    assert (result is None) == isinstance(fail, KeyboardInterrupt)
    if not fail:
        assert (result.error.within(0.1), {module.verdict for module in result.modules}) == (True, {"sound"})
        assert {module.name: module.calls for module in result.modules}["again"] == 3


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"recipe": "autocast-bf17"}, "did you mean 'autocast-bf16'"),
        ({"budget": 0}, "budget must be"),
        ({"model": F.relu}, "must be an nn.Module"),
        ({"model": nn.LazyLinear(3)}, "has no values yet"),
        ({"model": Lambda(torch.argmax)}, "no floating-point tensor"),
        ({"loss_fn": torch.square}, r"shape \[16, 32\]"),
        ({"kwargs": [1]}, "kwargs must be"),
    ],
)
def test_bad_input(changes, said):
    with pytest.raises(ValueError, match=said):
        conformance.audit(**dict(zip(("model", "args"), around(), strict=True)) | changes)


FACTORIES = """
import torch
class Lossy(torch.nn.Module):
    def forward(self, x):
        return (x + 64) - 64
def lossy():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8))
    model.add_module("<img src=x>'\\"", Lossy())
    return model, (torch.randn(16, 8),), lambda y: y.square().mean()
def bare():
    return torch.nn.Linear(8, 8)
"""


def test_the_command(project):
    project.write("model.py", FACTORIES)
    process = project.run("audit", "model.py:lossy", "--recipe=autocast-bf16", "--out=out")
    assert (process.returncode, "Keep <img" in process.stdout) == (1, True)
    written = json.loads((project.folder / "out/audit.json").read_text())
    assert written["modules"][0]["name"] == "<img src=x>'\""
    page = (project.folder / "out/audit.html").read_text()
    assert ("<img" in page, "&lt;img" in page, "<polyline" in page) == (False, True, True)
    refused = project.run("audit", "model.py:bare")
    assert (refused.returncode, "must return (model, args)" in refused.stderr) == (2, True)
