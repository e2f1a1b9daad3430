"""Which of a plain reference's options are varied, and what is compared under their other values."""

import enum
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from conformance import verify

from .support import checks_of, text_of

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("seeded")]
SPECIAL_VALUES = ["large", "huge", "tiny", "minute", "subnormal", "far_below", "far_above", "cancel"]
briefly = functools.partial(verify, effort=0.05, skip=SPECIAL_VALUES)


def needs(verdict):
    return {words for failure in verdict.failures for words in failure.when}


def centred(x, mean, stats, training=False):
    result = x - mean
    if training:
        mean.lerp_(x[0], 0.1)
        stats["top"] = x.amax()
    return result


@pytest.mark.parametrize(
    ("spoil", "wrong"),
    [
        (lambda x, mean, stats, before: None, set()),
        (lambda x, mean, stats, before: mean.copy_(before), {("forward", "mean")}),
        (lambda x, mean, stats, before: stats.update(top=x.amin()), {("forward", "stats['top']")}),
        (lambda x, mean, stats, before: x.mul_(2), {("inputs_untouched", "x")}),
    ],
    ids=["sound", "no update", "another entry", "another tensor"],
)
def test_under_another_option_a_kernel_writes_just_what_its_reference_does(spoil, wrong):
    def kernel(x, mean, stats, training=False):
        before, result = mean.clone(), centred(x, mean, stats, training)
        if training:
            spoil(x, mean, stats, before)
        return result

    verdict = briefly(kernel, centred, (torch.randn(4, 16), torch.randn(16), {}))
    assert ({(each.check, each.tensor) for each in verdict.failures}, verdict.ok) == (wrong, not wrong), verdict
    assert ("work on a clone" in text_of(verdict)) == (wrong == {("forward", "mean")})


def test_a_kernel_that_is_asked_to_work_in_place_may_do_so_though_its_reference_has_a_copy():
    def reference(x, inplace=False):
        return F.relu(x.float(), inplace).to(x.dtype)

    verdict = briefly(lambda x, inplace=False: F.relu(x, inplace), reference, (torch.randn(4, 16).bfloat16(),))
    assert verdict.ok, verdict
    wrong = briefly(lambda x, inplace=False: x.abs_() if inplace else x.relu(), reference, (torch.randn(4, 16).half(),))
    assert needs(wrong) == {"inplace is True"}


def test_a_switch_that_the_reference_never_reads_stays():
    def kernel(x, is_positive=False):
        return x if is_positive else x.abs()

    verdict = briefly(kernel, lambda x, is_positive=False: x.abs(), (torch.randn(4, 16),))
    assert (verdict.ok, "is_positive" in [each.name for each in verdict.untried]) == (True, True), verdict


def test_a_result_may_be_sorted_where_it_need_not_be():
    def reference(x, sorted=True):
        return x.topk(min(12, x.shape[-1]), sorted=sorted).values

    assert (verdict := briefly(lambda x, sorted=True: reference(x), reference, (torch.randn(4, 16),))).ok, verdict


def scaled(x, shift=0, doubles=False):
    return x * (1 + doubles) + shift


def as_an_autograd_function(function, *, takes_a_context):
    class Old(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, shift=0, doubles=False):
            return function(x, shift, doubles)

    class New(torch.autograd.Function):
        forward = staticmethod(function)
        setup_context = staticmethod(lambda *_: None)

    return (Old if takes_a_context else New).apply


FORMS = {
    "apply": functools.partial(as_an_autograd_function, takes_a_context=True),
    "apply without a context": functools.partial(as_an_autograd_function, takes_a_context=False),
    "wrapper": lambda function: lambda *args, **kwargs: function(*args, **kwargs),
    "positional only": lambda function: lambda x, shift=0, doubles=False, /: function(x, shift, doubles),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_default_is_varied_however_the_kernel_takes_it(form):
    kernel, args = FORMS[form](lambda x, shift=0, doubles=False: scaled(x, shift)), (torch.randn(4, 16),)
    (failure,) = briefly(kernel, scaled, args).failures
    assert failure.when == ("doubles is True",)
    assert torch.equal(kernel(*failure.args, **failure.kwargs), failure.args[0])
    assert (verdict := briefly(FORMS[form](scaled), scaled, args)).ok, verdict


def with_more(x, returns_both=False, out_dtype=None):
    return (x + 1, x * 2) if returns_both else (x + 1).to(out_dtype or x.dtype)


@pytest.mark.parametrize("reference", [F.relu, with_more])
def test_a_wrapper_is_not_held_to_options_that_it_was_not_written_for(reference):
    def kernel(*args, **kwargs):
        return reference(args[0].float(), **kwargs).bfloat16()

    assert (verdict := briefly(kernel, reference, (torch.randn(4, 16).bfloat16(),))).ok, verdict


def test_a_wrapper_need_not_take_the_options_of_its_reference():
    assert (verdict := briefly(FORMS["wrapper"](lambda x: x * 1), scaled, (torch.randn(4, 16),))).ok, verdict


def test_a_kernel_need_not_work_in_place_if_it_returns_the_result():
    assert (verdict := briefly(lambda input, inplace=False: input.relu(), F.relu, (torch.randn(4, 16),))).ok, verdict


def test_a_built_in_reference_gets_the_options_of_its_kernel():
    def kernel(x, approximate="none"):
        return F.silu(x) if approximate == "tanh" else F.gelu(x)

    assert needs(briefly(kernel, F.gelu, (torch.randn(4, 16),), skip=["nan_and_inf"])) == {"approximate is 'tanh'"}


def test_each_member_of_an_enum_is_tried():
    Kind = enum.IntEnum("Kind", ["ONE", "TWO", "THREE"])
    verdict = briefly(lambda x, kind=Kind.ONE: x * min(kind, 2), lambda x, kind=Kind.ONE: x * kind, (torch.ones(4, 8),))
    assert needs(verdict) == {f"kind is {Kind.THREE!r}"}, verdict


@pytest.mark.parametrize("given", [None, torch.bfloat16, torch.float32])
def test_a_result_has_the_dtype_that_an_option_asks_for(given):
    def reference(x, out_dtype=given):
        return (x.float() * 3).to(out_dtype or x.dtype)

    args = (torch.randn(4, 16).bfloat16(),)
    assert checks_of(briefly(lambda x, out_dtype=given: x * 3, reference, args)) == {"dtype"}
    verdict = briefly(lambda x, out_dtype=given: (x * 3).to(out_dtype or x.dtype), reference, args)
    assert verdict.ok, verdict


@pytest.mark.parametrize(
    ("module", "untried"),
    [
        (nn.Tanh(), {}),
        (nn.Dropout(0.25).eval(), {"mode": "after train()", "attributes": "p=0.25"}),
        (nn.Linear(16, 8, bias=False), {"attributes": "bias=None"}),
        (nn.BatchNorm1d(16), {"mode": "after eval()", "attributes": "momentum=0.1", "state": "after a few calls"}),
    ],
    ids=lambda each: type(each).__name__,
)
def test_what_steers_a_module_is_untried(module, untried):
    verdict = briefly(nn.Sequential(module), nn.Sequential(module), (torch.randn(4, 16),))
    found = {each.name: each.reason for each in verdict.untried if each.name in ("mode", "attributes", "state")}
    assert found.keys() == untried.keys(), verdict
    assert all(words in found[name] for name, words in untried.items()), verdict


def test_arguments_that_are_one_tensor_are_untried():
    verdict = briefly(lambda a, b: b * a.sin(), lambda a, b: a * b.sin(), (torch.randn(4, 16),) * 2)
    assert {"a and b", "ndim"} <= {each.name for each in verdict.untried}


def test_the_members_of_a_list_get_small_together():
    def clipped(gradients, most=1.0):
        factor = 1 / (torch.stack([each.norm() for each in gradients]).norm() + 1e-6)
        return [each * factor.clamp(max=most) for each in gradients]

    args = ([torch.randn(shape) for shape in ((8, 16), (16,), (4, 3, 5))],)
    verdict = verify(lambda gradients: clipped(gradients, torch.inf), clipped, args, skip=["search"], effort=0.05)
    assert "tiny" in {each.profile for each in verdict.failures}, verdict


def test_a_missing_result_is_named():
    verdict = briefly(torch.neg, lambda x: (-x, x.sum()), (torch.randn(4, 16),))
    assert "it gave no output[0], where the reference gives output[0], output[1]" in text_of(verdict)


def test_a_negative_value_is_tried_where_it_has_a_meaning_of_its_own():
    def stepped(x, step=1):
        return x[::step] if step > 0 else x.flip(0)[::-step]

    verdict = briefly(lambda x, step=1: x[:: abs(step)], stepped, (torch.randn(8, 16),), effort=0.3)
    assert needs(verdict) == {"step is -1"}


def test_a_kernel_need_not_know_every_way_to_turn_an_option_off():
    def capped(x, cap=2.0):
        return x.clamp(max=cap) if cap > 0 else x

    def kernel(x, cap=2.0):
        return x.clamp(max=cap) if cap else x

    assert (verdict := briefly(kernel, capped, (torch.randn(8, 16),), effort=0.3)).ok, verdict


def test_the_low_end_of_a_range_stays_below_the_high_one():
    def rescaled(x, low=2, high=100):
        return (x - low) / (high - low)

    def kernel(x, low=2, high=100):
        seen.add((low, high))
        return rescaled(x, low, high)

    seen = set()
    assert briefly(kernel, rescaled, (torch.randn(8, 16),), effort=0.5).ok
    assert (1031 in {high for _, high in seen}, all(low < high for low, high in seen)) == (True, True)


def test_a_step_gets_late_and_a_length_stays_within_its_tensor():
    def corrected(x, step=1, valid=3):
        return x * (torch.arange(x.shape[-1]) < valid) / (1 - 0.999**step)

    seen = set()

    def kernel(x, step=1, valid=3):
        seen.add(valid)
        return corrected(x, step if step < 1000 else torch.inf, valid)

    assert needs(briefly(kernel, corrected, (torch.randn(8, 16),), effort=0.5)) == {"step is 1031"}
    assert max(seen) <= 16


@pytest.mark.parametrize("reference", [lambda x: x.sum(-1), lambda x, num_splits=1: x.sum(-1)])
@pytest.mark.parametrize("drops_the_rest", [False, True])
def test_the_number_of_splits_varies_though_the_reference_has_no_use_for_it(reference, drops_the_rest):
    def kernel(x, num_splits=1):
        return x[:, : x.shape[1] - drops_the_rest * (x.shape[1] % num_splits)].sum(-1)

    verdict = briefly(kernel, reference, (torch.randn(8, 16),), effort=0.3)
    assert (verdict.ok, "num_splits is" in str(needs(verdict))) == (not drops_the_rest, drops_the_rest), verdict


@pytest.mark.parametrize("is_greedy", [lambda t: t == 0, lambda t: t < 1e-5])
def test_a_tensor_leaves_its_range_only_for_a_value_that_the_reference_looks_for(is_greedy):
    def divided(x, temperatures):
        return x / temperatures

    def guarded(x, temperatures):
        return x / temperatures.masked_fill(is_greedy(temperatures), 1)

    args = torch.randn(8, 16), torch.rand(8, 1) + 0.5
    assert needs(briefly(divided, guarded, args, effort=0.5)) == {"some of temperatures is 0"}
    assert briefly(guarded, divided, args, effort=0.5).ok


def test_the_length_of_a_list_is_untried():
    verdict = briefly(torch.cat, torch.cat, ([torch.randn(4, 8), torch.randn(4, 8)],))
    assert "the list always has a length of 2" in text_of(verdict)


def test_each_of_a_pair_of_floats_varies_and_they_stay_in_order():
    def clipped(x, ends=(0.8, 1.2)):
        return x.clamp(*ends)

    args = (torch.randn(8, 16),)
    assert needs(briefly(lambda x, ends=(0.8, 1.2): x.clamp(ends[0], 1.2), clipped, args, effort=0.5)) == {
        "ends is (0.8, 3.0)"
    }
    assert briefly(lambda x, ends=(0.8, 1.2): x.clamp(max=ends[1]).clamp(min=ends[0]), clipped, args).ok
