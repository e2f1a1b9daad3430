"""The audit's answers on what real models do: rounded buffers, routers, masks, overflow and known issues."""

import pytest
import torch
import torch.nn.functional as F
import torchaudio
from torch import nn

import conformance
from conformance import cases
from conformance.matrix.known_issues import built_in_issues

from .outside_models import causal_lm
from .test_audit import Lambda, accused, applied, around, half_only

pytestmark = pytest.mark.filterwarnings("ignore")


def far_llama():
    torch.manual_seed(0)
    model, batch = causal_lm("llama", initializer_range=0.1)
    positions = torch.cat([torch.arange(16), torch.arange(4000, 4016)]).expand(2, -1)
    return model, batch | {"position_ids": positions, "attention_mask": torch.ones(2, 32, dtype=torch.long)}


def test_a_rounded_rotary_buffer_is_named_and_kept_alone():
    model, batch = far_llama()
    result = conformance.audit(model, (), batch, recipe="bf16")
    assert (accused(result), result.modules[0].rounded) == (["model.rotary_emb"], "model.rotary_emb.inv_freq")
    keep = result.keep_in_fp32
    assert (keep.tensors, keep.modules, keep.runs, keep.parameter_share) == (["model.rotary_emb.inv_freq"], [], 1, 0)
    assert "Keep model.rotary_emb.inv_freq in fp32" in str(result)
    applied(keep.code, "keep_in_fp32")(model)
    assert (model.model.rotary_emb.inv_freq.dtype, model.lm_head.weight.dtype) == (torch.float32, torch.bfloat16)


class Waves(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.rate = nn.Parameter(torch.rand(32) + 1), nn.Parameter(torch.rand(32))

    def forward(self, x):
        return x + self.gain * (200 * self.rate.float()).sin().to(x.dtype)


def test_a_rounded_parameter_is_told_from_its_neighbours():
    result = conformance.audit(*around(Waves()), recipe="bf16")
    assert (accused(result), result.modules[0].rounded, result.keep_in_fp32.tensors) == (["1"], "1.rate", ["1.rate"])


def test_a_rounded_parameter_gets_its_cure_within_the_budget_too():
    result = conformance.audit(*around(Waves()), recipe="bf16", budget=10)
    assert (result.keep_in_fp32.tensors, result.keep_in_fp32.error.worse < result.error.worse / 4) == (["1.rate"], True)


def test_a_weight_that_does_not_fit_is_named():
    model, args = around(nn.Linear(32, 32), nn.Tanh())
    model[1].weight.data[0, 0] = -1e5
    result = conformance.audit(model, args, recipe="fp16", search=False)
    assert (result.not_finite.tensor, accused(result)) == ("the stored 1.weight", ["1"])
    assert "1.weight is too large" in str(result)


@pytest.mark.parametrize("recipe", ["as-is", "as-is-autocast-bf16", "as-is-autocast-fp16"])
def test_a_mixed_model_is_audited_as_it_is(recipe):
    model, batch = far_llama()
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    result = conformance.audit(model, (), batch, recipe=recipe)
    result.assert_ok()
    assert {dtype for module in result.modules for dtype in module.dtypes.parameters} == {"bf16"}
    assert "recipe as-is" not in str(result)
    if recipe == "as-is":
        cast = str(conformance.audit(model, (), batch, recipe="bf16", search=False))
        assert "model.rotary_emb.inv_freq from fp32 to bf16. To audit the model that you gave" in cast
        assert "earlier cast lost" in str(conformance.audit(model.bfloat16(), (), batch, recipe=recipe, search=False))


def reaching(value):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), Lambda(lambda x: x.float() / 1e5))
    nn.init.constant_(model[1].weight, value / 8)
    nn.init.zeros_(model[1].bias), nn.init.zeros_(model[0].weight), nn.init.ones_(model[0].bias)
    return model, (torch.randn(4, 8),)


@pytest.mark.parametrize("recipe", ["fp16", "autocast-fp16"])
@pytest.mark.parametrize("value", [80000, -80000, -66000])
def test_an_overflow_counts_in_both_directions(value, recipe):
    result = conformance.audit(*reaching(value), recipe=recipe, search=False)
    assert (accused(result), result.modules[0].verdict, result.not_finite.module) == (["1"], "overflows", "1")
    assert "the results are not finite" in str(result)


@pytest.mark.parametrize("fill", [lambda x: torch.finfo(x.dtype).min, lambda x: -65504, lambda x: -torch.inf])
def test_a_mask_is_no_overflow_and_takes_no_room(fill):
    def masked(x):
        mask = torch.zeros_like(x).masked_fill(torch.arange(32) > 20, fill(x))
        return 20 * x + mask

    result = conformance.audit(*around(masked, nn.Softmax(-1)), recipe="fp16", search=False)
    assert (result.not_finite, accused(result), result.little_room) == (None, [], [])


def test_a_nan_weight_is_named_and_its_module_is_not_called_sound():
    model, args = around(nn.Linear(32, 32))
    model[1].weight.data[3, 3] = torch.nan
    result = conformance.audit(model, args)
    assert (result.not_finite.tensor, result.not_finite.in_fp32_too, result.ok) == ("the stored 1.weight", True, False)
    assert {module.name: module.verdict for module in result.modules}["1"] == "not_judged"


@pytest.mark.parametrize(("value", "warned"), [(64544, ["1"]), (-64544, ["1"]), (9000, [])])
def test_peaks_and_little_room(value, warned):
    result = conformance.audit(*reaching(value), recipe="fp16", search=False)
    (layer,) = (module for module in result.modules if module.name == "1")
    assert layer.forward_peak.share == pytest.approx(abs(value) / 65504, rel=0.01)
    assert ([each.module for each in result.little_room], "Little room" in str(result)) == (warned, bool(warned))


def test_little_room_in_backward():
    model, args = around()
    result = conformance.audit(model, args, loss_fn=lambda y: 4e4 * y.float()[0, 0], recipe="autocast-fp16")
    assert [each.phase for each in result.little_room] == ["backward"]


@pytest.mark.parametrize("seed", [4, 5, 6, 7, 10])
def test_a_flipped_choice_of_expert_is_no_fault(seed):
    torch.manual_seed(seed)
    model, batch = causal_lm("mixtral", length=8, num_local_experts=8, output_router_logits=True)
    assert accused(conformance.audit(model, (), batch, search=False, seed=seed)) == []


class Router(nn.Linear):
    spoil = staticmethod(lambda scores: scores)

    def forward(self, x):
        scores = F.linear(x, self.weight)
        return x * scores.gather(1, self.spoil(scores).topk(2).indices).sum(1, keepdim=True)


def test_a_choice_that_is_not_near_a_tie_is_still_a_fault():
    model, args = around(Router(32, 8))
    model[1].spoil = lambda scores: (scores + 300) - 300
    assert accused(conformance.audit(model, args, recipe="bf16", search=False)) == ["1"]


def test_a_routers_large_bias_is_named_if_its_rounding_changes_the_choice():
    model, args = around(Router(32, 8))
    model[1].register_buffer("correction", 100 + torch.rand(8))
    model[1].spoil = lambda scores: scores.float() + model[1].correction
    assert conformance.audit(model, args, recipe="bf16").keep_in_fp32.tensors == ["1.correction"]


def test_no_gradient_is_not_a_gradient_error_of_zero():
    model, args = around()
    result = conformance.audit(model.requires_grad_(False), args)
    assert (result.ok, result.error.gradient, "gradient error" in str(result)) == (True, None, False)


def test_the_chart_marks_the_inf_and_the_accused_and_underflow_is_not_claimed(tmp_path):
    result = conformance.audit(*reaching(80000), recipe="fp16", search=False)
    result.write(tmp_path)
    chart = (tmp_path / "audit.html").read_text().partition("<svg")[2].partition("</svg>")[0]
    assert (result.underflow, "first inf: " in chart, "accused: " in chart) == (None, True, True)


def test_it_says_that_a_compiled_model_was_run_eagerly():
    def notes(model):
        return [note for note in conformance.audit(model, args).notes if "eagerly" in note]

    model, args = around(nn.Tanh())
    assert (len(notes(model)), len(notes(torch.compile(model, backend="eager")))) == (0, 1)
    assert notes(around(torch.compile(lambda x: x.tanh(), backend="eager"))[0])
    model[1].compile(backend="eager")
    assert notes(model)


def test_a_half_only_kernel_passes_where_it_runs():
    result = conformance.audit(*around(half_only), recipe="autocast-bf16")
    assert (result.ok, result.raises, "In the fp32 run" in str(result)) == (True, [], True)


def test_a_batch_as_args_is_named_as_the_mistake():
    with pytest.raises(ValueError, match=r"input_ids, labels.* as kwargs"):
        conformance.audit(*causal_lm("llama"))
    assert conformance.audit(Lambda(lambda batch: batch["x"].tanh()), {"x": torch.randn(9)}).ok


def known(result):
    return [issue for cell in result.cells for issue in cell.known]


@pytest.mark.parametrize("padded", [False, True])
def test_a_masked_row_issue_needs_a_masked_row(padded):
    mask = torch.zeros(16, 16).masked_fill(torch.ones(16, 16).triu(1).bool(), -1e9)
    mask[:2] = -1e9 if padded else mask[:2]

    def attend(x):
        return F.scaled_dot_product_attention(*[x[None, None]] * 3, attn_mask=mask)[0, 0]

    issues = known(conformance.audit(*around(attend), search=False))
    assert [("masked wholly" in each.reason, each.module) for each in issues] == [(True, "1")] * padded


@pytest.mark.parametrize(("rows", "shown"), [(16, 0), (64, 1)])
def test_an_issue_of_size_is_shown_from_that_size(rows, shown):
    result = conformance.audit(nn.LayerNorm(32), torch.randn(rows, 32), recipe="bf16", search=False)
    assert ["rows = 64" in each.because for each in known(result)] == [True] * shown


class Transducer(nn.Linear):
    def forward(self, x):
        numbers = [torch.tensor(each, dtype=torch.int32) for each in ([[1, 2]], [4], [2])]
        return torchaudio.functional.rnnt_loss(super().forward(x), *numbers, blank=0)


def test_the_issue_that_breaks_a_model_is_shown_with_the_function_that_it_calls():
    original = torchaudio.functional.rnnt_loss
    result = conformance.audit(Transducer(8, 5), torch.randn(1, 4, 3, 8))
    assert ["no bf16 kernel" in each.reason for each in known(result)] == [True]
    assert result.raises[0].apply_to == "torchaudio.functional.rnnt_loss in (model)"
    assert torchaudio.functional.rnnt_loss is original


@pytest.mark.quick
def test_every_size_where_an_issue_starts_is_one_that_is_measured():
    source = (cases.FOLDER / "_measures.py").read_text()
    names = {name for issue in built_in_issues(cases.op_names()) for name in issue.entry.starts_at}
    assert {name for name in names if f'"{name}":' not in source} == {"calls"}
