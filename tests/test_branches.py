"""The branches of a kernel's own code: the search aims at those that sizes choose, and a pass names the rest."""

import sys

import pytest
import torch

from conformance import verify

pytestmark = pytest.mark.usefixtures("seeded")
WIDTH_OF_A_MODEL = 2880


def row_sums(x):
    return x.sum(-1)


def untaken(kernel, **options):
    verdict = verify(kernel, row_sums, (torch.randn(16, 64, requires_grad=True),), effort=0.2, **options)
    assert verdict.ok, verdict
    return {each.reason.split("`")[1]: each for each in verdict.untried if ".py:" in each.name}


def for_one_width(x):
    if x.shape[-1] == WIDTH_OF_A_MODEL:
        return row_sums(x[:, :2048])
    return row_sums(x)


def for_a_window_of_two_sizes(x, tile=50):
    rows, width = x.shape
    if rows == 3 * tile and 1400 < width < 1500:
        x = x.clamp(min=-60)
    return row_sums(x)


def with_other_paths(x):
    if x.dim() != 2:
        raise ValueError("it takes a matrix")
    if x.is_cuda:
        return x.double().sum(-1).float()
    if len(x) == 1:
        return x[0].sum()[None]
    return Sums.apply(x)


class Sums(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return row_sums(x)

    @staticmethod
    def backward(ctx, upstream):
        if upstream.numel() < 2**31:
            return upstream[:, None].expand(ctx.shape)
        return upstream.repeat_interleave(ctx.shape[1]).view(ctx.shape)


@pytest.mark.parametrize(
    ("kernel", "needs"),
    [(for_one_width, ["width is 2,880"]), (for_a_window_of_two_sizes, ["rows is 150", "width is 1,401", "x "])],
)
def test_a_path_for_lengths_that_no_class_has_is_taken(kernel, needs):
    when = verify(kernel, row_sums, (torch.randn(16, 64),)).failures[0].when
    assert len(when) == len(needs)
    assert all(any(each.startswith(need) for each in when) for need in needs)


def test_a_length_that_choices_holds_still_stays_and_its_path_is_untried():
    assert list(untaken(for_one_width, choices={"width": [64]})) == ["x.shape[-1] == WIDTH_OF_A_MODEL"]


def test_a_pass_names_the_branches_that_never_ran_and_no_refusal():
    found = untaken(with_other_paths)
    assert list(found) == ["x.is_cuda", "upstream.numel() < 2 ** 31"]
    assert found["x.is_cuda"].name == f"test_branches.py:{with_other_paths.__code__.co_firstlineno + 3}"
    assert ["never true" in each.reason for each in found.values()] == [True, False]
    assert sys.gettrace() is None


def test_a_coverage_tool_goes_on_seeing_the_kernel():
    entered = set()
    sys.settrace(tool := lambda frame, event, argument: entered.add(frame.f_code))
    try:
        assert not untaken(with_other_paths, skip=["backward"])
        assert sys.gettrace() is tool
    finally:
        sys.settrace(None)
    assert with_other_paths.__code__ in entered


def test_nothing_is_said_of_a_compiled_kernel():
    compiled = torch.compile(row_sums, backend="eager", fullgraph=True)

    def kernel(x):
        if x.is_cuda:
            return row_sums(x)
        return compiled(x)

    assert not untaken(kernel, choices={"rows": [16], "width": [64]})
