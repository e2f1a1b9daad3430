"""Padding that is in the example does not cost a kernel its other inputs."""

import pytest
import torch
import torch.nn.functional as F

from conformance import verify

pytestmark = pytest.mark.usefixtures("seeded")


def left_padded(masking, fill):
    def earlier_keys(scores):
        hidden = torch.ones(scores.shape, dtype=torch.bool).triu()
        masked = scores.masked_fill(hidden, fill) if masking == "filled" else scores + fill * hidden
        return (masked + fill * hidden.triu(2) if masking == "added twice" else masked).softmax(-1) * ~hidden

    return earlier_keys, (torch.randn(16, 24),)


def mean_of_an_empty_row():
    keep = torch.arange(8) < torch.tensor([8, 5, 0, 3] * 4)[:, None]
    return lambda x, keep: (x * keep).sum(1) / keep.sum(1), (torch.randn(16, 8, requires_grad=True), keep)


def nan_in_the_gradient_alone():
    def reference(x):
        return (x + torch.full_like(x, -torch.inf).triu()).softmax(-1).nan_to_num()

    return reference, (torch.randn(16, 24, requires_grad=True),)


def padded_vocabulary():
    logits = torch.randn(16, 64).masked_fill(torch.arange(64) >= 50, -torch.inf)
    return lambda logits, labels: F.cross_entropy(logits, labels), (logits, torch.randint(50, (16,)))


def unwritten_cache():
    cache = torch.randn(16, 24, 8).masked_fill(torch.arange(24)[:, None] >= 5, torch.nan)
    return lambda cache: cache[:, :5].sum(1), (cache,)


CASES = {
    **{
        f"{fill:g} {masking}": lambda masking=masking, fill=fill: left_padded(masking, fill)
        for masking in ("filled", "added", "added twice")
        for fill in (-1e9, torch.finfo(torch.float32).min)
    },
    "-inf filled": lambda: left_padded("filled", -torch.inf),
    **{it.__name__: it for it in (mean_of_an_empty_row, nan_in_the_gradient_alone, padded_vocabulary, unwritten_cache)},
}


@pytest.mark.parametrize("name", CASES)
def test_a_fault_at_many_rows_is_found(name):
    reference, args = CASES[name]()

    def first_block(x, *rest):
        return reference(x, *rest) * (len(x) <= 64)

    verdicts = [verify(each, reference, args, effort=0.05, skip=["other_batches"]) for each in (reference, first_block)]
    assert [(each.ok, bool(each.failures)) for each in verdicts] == [(True, False), (False, True)], verdicts


def test_a_masked_row_does_not_widen_the_floor():
    reference, args = left_padded("filled", -1e9)
    assert verify(lambda scores: reference(scores) * 1.001, reference, args, stress=False).failures
