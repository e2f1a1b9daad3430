"""The references, against other derivations of the same maths, and the arithmetic of the floor."""

import importlib
import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from conformance import Profile, cases
from conformance.cases import _masks, rnnt_loss
from conformance.checking.subject import Subject
from conformance.loading import load_kernel
from conformance.oracle.compare import compare
from conformance.oracle.expected import Expected
from conformance.oracle.expected_tensor import ExpectedTensor
from conformance.oracle.marks import Exact
from conformance.oracle.reference import evaluate
from conformance.oracle.totals import one_rounding
from conformance.spec.formats import BF16, FORMATS, FP16, FP32, FP64, format_of
from conformance.spec.precision import Precision

from . import support

pytestmark = pytest.mark.quick
seeded = support.seeded_examples(40)
OPS = {name: importlib.import_module(f"conformance.cases.{name}").OP for name in cases.op_names()}
_WITHOUT_FP64 = ("adamw", "dropout", "rnnt_loss", "quantize", "top_k_routing")
WITH_STOCK_IN_FP64 = [name for name, op in OPS.items() if name not in _WITHOUT_FP64 and not op.shards]


def problem_of(op, profile, number_format=FP32, seed=0):
    return support.problem_of(op, Precision(number_format, number_format), seed, profile)


def loss_by_enumeration(log_probs, labels, frames, blank):
    """Sum over every order of `frames` blanks and the labels that ends in a blank."""
    moves, paths = frames - 1 + len(labels), []
    for label_moves in itertools.combinations(range(moves), len(labels)):
        t = u = score = 0
        for move in range(moves + 1):
            is_label = move in label_moves
            score = score + log_probs[t, u, labels[u] if is_label else blank]
            t, u = t + (not is_label), u + is_label
        paths.append(score)
    return -torch.stack(paths).logsumexp(0)


@seeded
@given(st.integers(1, 5), st.integers(1, 4), st.sampled_from([0, 2, -1]), st.integers(0, 99))
def test_the_rnnt_reference_sums_every_alignment(frames, labels, blank, seed):
    sizes = {"frames": frames, "labels": labels, "classes": 5, "fewest_frames": 1, "fewest_labels": 0}
    problem = problem_of(rnnt_loss.OP, Profile("small", blank=blank, reduction="none", std=2, **sizes), seed=seed)
    logits, targets, logit_lengths, target_lengths = problem.tensors.values()
    logits = logits.double().requires_grad_()
    samples = zip(logits.log_softmax(-1), targets, logit_lengths, target_lengths, strict=True)
    losses = torch.stack([loss_by_enumeration(scores, y[:u], int(t), blank) for scores, y, t, u in samples])
    losses.backward(problem.upstream("output", losses.shape).double())
    reference = evaluate(problem, torch.float64, Exact()).values
    torch.testing.assert_close(reference["output", "output"], losses.detach(), rtol=1e-12, atol=1e-12)
    torch.testing.assert_close(reference["gradient", "logits"], logits.grad, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("name", WITH_STOCK_IN_FP64)
def test_references_agree_with_stock_pytorch_in_fp64(name):
    op = OPS[name]
    for profile in op.profiles:
        problem = problem_of(op, profile, FP64)
        inputs = {each: problem.tensors[each].clone().requires_grad_() for each in problem.named("input")}
        subject = Subject(load_kernel(None, op), problem, torch.device("cpu"))
        stock = subject(inputs | {each: problem.tensors[each] for each in problem.named("constant")})
        reference = evaluate(problem, torch.float64, Exact()).values
        outputs = {output: stock[output] for kind, output in reference if kind == "output"}
        roots = {output: value for output, value in outputs.items() if value.requires_grad}
        torch.autograd.backward([*roots.values()], [problem.upstream(n, t.shape).double() for n, t in roots.items()])
        for (kind, tensor), value in reference.items():
            # Stock PyTorch's backward is wrong on those rows, in any dtype.
            if kind == "output" or profile.name != "rows_at_min":
                got = outputs[tensor] if kind == "output" else (inputs | subject.state)[tensor].grad
                torch.testing.assert_close(value, got, rtol=1e-6, atol=1e-6, msg=f"{profile.name}: {tensor}")


def test_the_adamw_reference_agrees_with_stock_pytorch_in_fp64():
    """Apart, since its call gives its results in fp32."""
    for profile in OPS["adamw"].profiles:
        problem = problem_of(OPS["adamw"], profile, FP64)
        stock = Subject(torch.optim.AdamW, problem, torch.device("cpu"))(dict(problem.tensors))
        for (_, name), value in evaluate(problem, torch.float64, Exact()).values.items():
            torch.testing.assert_close(value.float(), stock[name], rtol=1e-5, atol=1e-6)


@seeded
@given(st.sampled_from([torch.float16, torch.bfloat16, torch.float32]), st.floats(0, 6e4))
def test_ulp_is_the_gap_to_the_next_number(dtype, number):
    value = torch.tensor(number).to(dtype)
    above = torch.nextafter(value, torch.tensor(math.inf, dtype=dtype))
    assert format_of(dtype).spacing(-value.double()) == above.double() - value.double()


@pytest.mark.parametrize("each", FORMATS.values(), ids=FORMATS)
def test_a_format_has_the_digits_and_range_of_its_dtype(each):
    info = torch.finfo(each.dtype)
    assert (each.eps, each.smallest_normal, each.largest) == (info.eps, info.smallest_normal, info.max)


def test_an_unknown_dtype_gets_no_floor():
    with pytest.raises(ValueError, match="unknown number format 'complex64'"):
        format_of(torch.complex64)


@pytest.mark.parametrize("half", [FP16, BF16], ids=lambda each: each.name)
def test_rounding_the_truth_once_is_about_the_floor(half):
    for expected in Expected(problem_of(OPS["layer_norm"], Profile("typical"), half)).floor.values():
        assert 0.3 < compare(half.round(expected.truth), expected, math.inf).whole < 1.3


@pytest.mark.parametrize("half", [FP16, BF16], ids=lambda each: each.name)
def test_the_audits_floor_is_the_sum_of_the_oracles(half):
    expected = Expected(problem_of(OPS["dropout"], Profile("typical"), half)).floor["output", "output"]
    summed = one_rounding(expected.truth, expected.truth.square().sum().item(), half)
    assert math.sqrt(summed) == pytest.approx(expected.variance.sum().sqrt().item(), rel=0.1)


def expected_of(truth):
    truth = torch.as_tensor(truth, dtype=torch.float64)
    return ExpectedTensor(truth, torch.ones_like(truth), truth.float())


def test_one_bad_row_fails_although_the_whole_is_within_budget():
    got = torch.zeros(1000, 32)
    got[-1] = 9
    error = compare(got, expected_of(torch.zeros(1000, 32)), math.inf)
    assert (round(error.whole, 2), error.part) == (0.28, 9)
    assert error.budget_used > 1
    assert error.worst.index == [999, 0]


@pytest.mark.parametrize(
    ("got", "truth", "passes"),
    [
        (math.inf, 7e4, True),
        (7e4, 7e4, True),
        (-math.inf, -math.inf, True),
        (math.inf, 6e4, False),
        (-math.inf, 7e4, False),
        (math.nan, 7e4, False),
        (65504, 7e4, False),
        (0, math.inf, False),
    ],
)
def test_inf_is_right_only_where_the_truth_does_not_fit(got, truth, passes):
    assert (compare(torch.tensor([got, 1.0]), expected_of([truth, 1.0]), 65504).budget_used <= 1) == passes


@pytest.mark.parametrize("rate", [0.001, 0.3, 0.5, 0.9])
def test_mask_statistics_pass_fair_masks_and_catch_unfair_ones(rate):
    generator = torch.Generator().manual_seed(0)
    mask, other = torch.rand(2, 1000, 1000, generator=generator) < rate
    assert not _masks.improbable_count(mask.sum(), mask.numel(), rate)
    assert not _masks.patterns(mask)
    assert not _masks.repeats(mask, other)
    assert _masks.improbable_count(mask.sum(), mask.numel(), rate * 0.7)
    assert _masks.patterns(mask[:1].expand_as(mask)) or not mask[0].any()
    assert _masks.repeats(mask, mask)


@pytest.mark.quick
@pytest.mark.parametrize(("may_cancel", "times", "passes"), [(True, 20, True), (True, 40, False), (False, 20, False)])
def test_one_of_very_many_elements_may_be_further_off_where_formulas_cancel_differently(may_cancel, times, passes):
    """As in flash attention's gradients, against the textbook formula."""
    truth = torch.ones(1000, 64, dtype=torch.float64)
    got = truth.clone()
    got[5, 5] += times * 1e-3
    expected = ExpectedTensor(truth, torch.full_like(truth, 1e-6), may_cancel=may_cancel)
    assert (compare(got, expected, largest=1e38).budget_used <= 1) == passes
