"""What a kernel keeps from an earlier call that was unlike this one."""

import pytest
import torch
from torch import nn

from conformance import verify

from .plain_kernels import randn
from .support import checks_of

pytestmark = pytest.mark.usefixtures("seeded")
TILE = 32


def column_sums(x):
    return x.sum(0)


def through_a_tile(is_cleared):
    tiles = {}

    def kernel(x):
        tile, total = tiles.setdefault(x.shape[1], torch.zeros(TILE, x.shape[1])), 0
        for rows in x.detach().split(TILE)[::-1]:
            tile[: len(rows)] = rows
            if is_cleared:
                tile[len(rows) :] = 0
            total = total + ((torch.arange(TILE) < len(rows))[:, None] * tile).double().sum(0)
        return total.float()

    return kernel


def test_a_stale_row_that_is_multiplied_by_zero_shows_after_a_call_on_nan():
    settings = {"choices": {"rows": [60], "width": [8]}, "effort": 0.1}
    args = (torch.randn(60, 8),)
    (failure,) = verify(through_a_tile(False), column_sums, args, **settings).failures
    assert (failure.check, failure.when) == ("between_calls", ("an earlier call of the same shapes had NaN",))
    assert verify(through_a_tile(True), column_sums, args, **settings).ok
    assert verify(through_a_tile(False), column_sums, args, skip=["nan_and_inf"], **settings).ok


def segment_sums(x, counts):
    return torch.stack([each.sum(0) for each in x.split(counts.tolist())])


@pytest.mark.parametrize("is_cleared", [False, True])
def test_an_empty_segment_follows_a_call_that_filled_it(is_cleared):
    workspaces = {}

    def kernel(x, counts):
        out = workspaces.setdefault((*x.shape, len(counts)), torch.zeros(len(counts), x.shape[1]))
        for index, rows in enumerate(x.detach().split(counts.tolist())):
            if len(rows) or is_cleared:
                out[index] = rows.sum(0)
        return out.clone()

    verdict = verify(kernel, segment_sums, (torch.randn(24, 8), torch.tensor([5, 9, 3, 7])))
    assert verdict.ok == is_cleared, verdict
    assert is_cleared or "counts cuts empty segments" in verdict.failures[0].when


def test_a_copy_that_only_inference_keeps_is_found_stale():
    kept = {}

    def kernel(x, w):
        if torch.is_grad_enabled():
            return x * w
        if kept.get("of") is not w:
            kept.update(of=w, copy=w.clone())
        return x * kept["copy"]

    (failure,) = verify(kernel, torch.mul, (randn(4, 8), randn(8)), effort=0.1).failures
    assert failure.check == "between_calls"
    assert "it runs under no_grad" in failure.when


def test_a_plan_may_be_kept_for_a_tensor_of_counts():
    kept = {}

    def kernel(x, counts):
        if kept.get("of") is not counts:
            kept.update(of=counts, plan=counts.clone())
        return segment_sums(x, kept["plan"])

    args = torch.randn(24, 8), torch.tensor([5, 9, 3, 7])
    assert (verdict := verify(kernel, segment_sums, args, effort=0.3)).ok, verdict


class Ramp(nn.Module):
    def forward(self, x):
        return x * self.table(max(len(x), 256))[: len(x), None]

    def table(self, length):
        return torch.arange(1, length + 1) / length


class CachedRamp(Ramp):
    def __init__(self, is_stale):
        super().__init__()
        self.is_stale, self.length = is_stale, 0

    def table(self, length):
        if not self.length or self.is_stale(self.length, length):
            self.length, self.kept = length, super().table(length)
        return torch.cat([self.kept, self.kept.new_ones(length)])


@pytest.mark.parametrize(
    ("is_stale", "words"),
    [(int.__lt__, "after this longer call"), (int.__gt__, "after a shorter call"), (int.__ne__, None)],
    ids=["never_shrinks", "never_grows", "sound"],
)
def test_a_module_goes_to_a_long_input_and_back(is_stale, words):
    verdict = verify(kernel := CachedRamp(is_stale), Ramp(), (torch.randn(16, 8),), skip=["search"])
    assert checks_of(verdict) == ({"between_calls"} if words else set()), verdict
    assert all(words in each.message for each in verdict.failures)
    assert kernel.length == 0
