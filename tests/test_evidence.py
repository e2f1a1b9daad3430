"""A pass needs a comparison that could have failed, and says what it would have noticed."""

import re

import pytest
import torch
import torch.nn.functional as F

from conformance import verify
from conformance.oracle import runs

from .plain_kernels import randn, rounding_once, swiglu
from .support import alone, checks_of, not_judged, text_of

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("seeded")]
FEW_SHAPES = ["usual", "odd", "long", "many", "cancel", "search"]


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_a_pass_states_an_error_that_it_would_notice(dtype):
    def judged(error):
        return alone(rounding_once(lambda a, b: swiglu(a, b) * (1 + error)), swiglu, args, dtype=dtype)

    args = randn(2, 16, 64).unbind()
    figure, percent = re.search(r"would notice an error of ([\d.e-]+)(%?)", str(judged(0))).groups()
    resolution = float(figure) / (100 if percent else 1)
    assert resolution < {"fp32": 2e-5, "fp16": 3e-3, "bf16": 2e-2}[dtype]
    assert checks_of(judged(1.1 * resolution)) >= {"forward", "backward"}


def test_a_truth_with_no_finite_element_is_not_judged():
    assert "output has no finite element" in not_judged(
        verify(torch.log, torch.log, (-torch.rand(8, 8),), skip=FEW_SHAPES)
    )
    assert "x.grad has no finite" in not_judged(
        alone(torch.sqrt, lambda x: x.sqrt(), (torch.zeros(8, 8, requires_grad=True),))
    )


def test_zeros_must_fail_on_some_profile():
    args = (-torch.rand(8, 32),)
    assert "all zero" in not_judged(alone(F.relu, F.relu, args))
    assert verify(F.relu, F.relu, args, skip=FEW_SHAPES).ok


def test_one_result_that_drowns_in_its_floor_is_enough():
    def reference(x):
        return x * 2, (x + 4000) - 4000

    assert "could change output[1] so much" in not_judged(
        alone(reference, reference, (torch.randn(8, 32),), dtype="bf16")
    )
    assert alone(reference, reference, (torch.randn(8, 32),), dtype="fp32").ok


def test_rows_that_cannot_be_told_apart_are_not_judged():
    def reference(x):
        return (x + 400) - 392

    assert "rows in the wrong order" in not_judged(alone(reference, reference, (torch.randn(8, 32),), dtype="bf16"))


def test_a_result_that_is_zero_by_construction_is_no_obstacle():
    def reference(x, bias):
        return (y := (x + bias).softmax(-1)), y.sum(-1) - 1

    assert alone(rounding_once(reference), reference, (randn(8, 32), randn(1)), dtype="bf16").ok


def test_check_does_not_pass_an_op_file_on_which_zeros_would(lab, project):
    code = """
        import torch
        from conformance import Op, Profile

        OP = Op(
            inputs=lambda p: {"x": -torch.rand(8, 32) - 1},
            reference=lambda p, x: x.relu(),
            call_function=lambda kernel, p, x: kernel(x),
            profiles=[Profile("typical")],
        )
    """
    assert lab.cell(str(project.write("dead.py", code)), "torch:relu").status == "error"
    assert (
        0
        < lab.cell("gelu", "torch.nn.functional:gelu", {"sizes": {"rows": [4], "width": [64]}}, dtype="bf16").resolution
        < 0.02
    )


def test_masked_classes_are_never_the_labels():
    def example(rows=4, classes=40):
        return randn(rows, classes), torch.randint(classes, (rows,))

    def reference(x, labels):
        return F.cross_entropy(x, labels, reduction="none")

    def counts_masked_classes(x, labels):
        return reference(x.clamp(min=-3), labels) if x.isinf().sum() > 1 else reference(x, labels)

    verdict = verify(counts_masked_classes, reference, example, skip=[*FEW_SHAPES, "nan_and_inf"])
    assert {each.profile for each in verdict.failures} == {"masked_classes"}
    assert all("expected inf" not in each.message for each in verdict.failures)


def test_a_derived_input_whose_truth_is_not_finite_is_drawn_again():
    made = []

    def example(rows=4):
        made.append(rows)
        is_unlucky = rows == 1031 and made.count(rows) < 3
        return (torch.rand(rows, 4) - 2 * is_unlucky,)

    verdict = verify(lambda x: x[:1024].log().sum(0), lambda x: x.log().sum(0), example, skip=["long", "many"])
    assert {each.profile for each in verdict.failures} == {"odd_rows"}


def test_a_fault_of_the_oracle_drops_no_profile(monkeypatch):
    def broken(*_):
        raise ZeroDivisionError

    monkeypatch.setattr(runs, "_require_fit", broken)
    with pytest.raises(ZeroDivisionError):
        verify(torch.sin, torch.sin, (randn(8, 8),), skip=FEW_SHAPES)


def test_what_the_reference_raises_on_a_size_is_quoted():
    def reference(x):
        assert len(x) > 1, "one row is too few"
        return x - x.mean(0)

    verdict = verify(reference, reference, (randn(8, 8),), skip=FEW_SHAPES)
    assert "one_rows: the reference raised AssertionError: one row is too few" in text_of(verdict)


def test_a_reference_that_checks_its_range_is_judged():
    args = torch.rand(8, 32).requires_grad_(), torch.randint(2, (8, 32)).float()
    assert alone(F.binary_cross_entropy, F.binary_cross_entropy, args).ok


def test_a_failure_outside_the_examples_domain_says_so():
    """All its data are from `rand`, so nothing shows whether their range is meant."""

    def assumes_a_decay(x, decay):
        return x * decay.abs()

    args = torch.rand(8, 32), torch.rand(8, 32)
    verdict = verify(assumes_a_decay, lambda x, decay: x * decay, args, skip=FEW_SHAPES)
    assert "decay is between 0 and 1. If the kernel is not meant for others, pass fixed=[" in text_of(verdict)
    assert verify(assumes_a_decay, lambda x, decay: x * decay, args, fixed=["decay"], skip=FEW_SHAPES).ok
    assert "domain" not in str(verify(lambda x, decay: 2 * x * decay, lambda x, decay: x * decay, args))


def by_slices(values, lengths):
    return torch.stack([row[:length].sum(0) for row, length in zip(values, lengths.tolist(), strict=True)])


def by_mask(values, lengths):
    return (values * (torch.arange(values.shape[1]) < lengths[:, None])[..., None]).sum(1)


@pytest.mark.parametrize("reference", [by_slices, by_mask])
@pytest.mark.parametrize("lengths", [[12, 5, 9], [12, 12, 12]], ids=["ragged", "full"])
def test_lengths_stay_within_what_they_measure(reference, lengths):
    longest = {}

    def kernel(values, lengths):
        longest[values.shape[1]] = max(longest.get(values.shape[1], 0), int(lengths.max()))
        return by_slices(values, lengths)

    assert verify(kernel, reference, (torch.randn(3, 12, 16), torch.tensor(lengths)), skip=["long", "many"]).ok
    assert longest.items() >= {1: 1, 7: 7, 1031: 1031}.items()
    assert all(length <= room for room, length in longest.items())


def test_a_length_that_is_a_whole_number_stays_within_its_tensor():
    def kernel(cache, used):
        return cache.index_select(0, torch.arange(used)).sum(0)

    assert verify(kernel, lambda cache, used: cache[:used].sum(0), (torch.randn(24, 8), 20), skip=FEW_SHAPES).ok


def test_no_label_keeps_a_block_from_being_wholly_masked():
    def trips_on_a_masked_block(x, labels):
        return reference(x, labels).masked_fill(x[:, :8192].isneginf().all(-1), torch.nan)

    def reference(x, labels):
        return F.cross_entropy(x, labels, reduction="none")

    args = torch.randn(16, 64), torch.randint(64, (16,))
    verdict = verify(trips_on_a_masked_block, reference, args, skip=["search", "nan_and_inf", "many"])
    assert {each.profile for each in verdict.failures} == {"masked_width"}
