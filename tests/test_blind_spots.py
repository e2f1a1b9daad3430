"""Faults that hide from a comparison of one call's large results, against a plain reference."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from conformance import verify
from conformance.checking.checks import batches

from .plain_kernels import randn, rms_norm, rounding_once
from .support import alone, checks_of

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("seeded")]


def with_gradient(x, change):
    y = x.clone()
    if y.requires_grad:
        y.register_hook(change)
    return y


@pytest.mark.parametrize(
    ("wrong", "check"),
    [
        (lambda x: F.silu(x) * (x > -7), "forward"),
        (lambda x: F.silu(with_gradient(x, lambda g: g * (x > -7))), "backward"),
        (lambda x: F.silu(x) + 2e-4, "forward"),
    ],
)
def test_small_elements_have_a_floor_of_their_own(wrong, check):
    x = (3 * torch.randn(64, 64)).requires_grad_()
    assert check in checks_of(alone(rounding_once(wrong), F.silu, (x,), dtype="bf16"))
    assert alone(rounding_once(lambda x: x * x.sigmoid()), F.silu, (x,), dtype="bf16").ok


def test_a_bias_under_one_ulp_fails():
    verdict = alone(rounding_once(lambda x: x.sin() * 1.003), torch.sin, (randn(64, 64),), dtype="bf16")
    assert "too large on average" in verdict.failures[0].message


def test_a_sound_backward_need_not_cancel_where_the_reference_does():
    def causal(*tensors):
        return F.scaled_dot_product_attention(*tensors, is_causal=True)

    assert alone(causal, causal, randn(3, 2, 2, 64, 32).unbind(), dtype=["fp16", "bf16"]).ok


@pytest.mark.parametrize("wrong_call", [2, 3, 6, 9, 12, 14, 18])  # 13 and 15 are only the yardsticks of 12 and 14
def test_every_call_has_its_values_looked_at(wrong_call):
    calls = itertools.count(1)
    verdict = alone(lambda x: x.sin() * (1 + (next(calls) == wrong_call)), torch.sin, (randn(16, 64),))
    assert next(calls) > wrong_call
    assert verdict.failures


def test_a_module_that_keeps_a_copy_of_its_weight_fails():
    class Packed(nn.Linear):
        def forward(self, x):
            packed = vars(self.weight).setdefault("packed", self.weight.detach().clone())
            return F.linear(x, packed + (self.weight - self.weight.detach()), self.bias)

    assert "between_calls" in checks_of(alone(Packed(8, 8), nn.Linear(8, 8), (randn(4, 8),)))


@pytest.mark.parametrize(
    ("kernel", "reference", "swallows"),
    [
        (lambda x: x.where(x > 0, 0), F.relu, True),
        (lambda x: F.relu(with_gradient(x, torch.nan_to_num)), F.relu, True),
        (lambda x: x.relu() + 0 * x.sum(), F.relu, False),  # it spreads further
        (lambda x: 1 / (1 + (-x).exp()), torch.sigmoid, False),  # inf has a finite result
    ],
)
def test_nan_and_inf_must_get_through(kernel, reference, swallows):
    x = (torch.rand(16, 64) + 0.1).requires_grad_()
    assert checks_of(alone(kernel, reference, (x,))) == ({"nan_and_inf"} if swallows else set())


def test_an_input_that_is_overwritten_in_one_layout_alone():
    def kernel(x):
        y = x.clone().sin()
        if x.stride(1) < x.stride(2) < x.stride(0) and x.stride(1) == 1:
            x.data.zero_()
        return y

    verdict = alone(kernel, torch.sin, (randn(4, 6, 3, 8),))
    assert [each.message for each in verdict.failures] == ["with channels_last inputs, forward overwrites x"]


def jitters(x):
    return x.sin() * (1 + 2**-23 * (next(jitters.calls) % 5))


jitters.calls = itertools.count()


def follows_the_batch(x):
    return x.sin() * (1 + 2**-23 * (len(x) > 100))


@pytest.mark.parametrize(
    ("kernel", "promise", "words"),
    [(jitters, "repeatable", "not bitwise repeatable"), (follows_the_batch, "batch_invariant", "not batch-invariant")],
)
def test_a_trait_is_shown_and_fails_only_if_promised(kernel, promise, words):
    settings = {"args": (randn(16, 64),), "skip": ["odd", "long", "many", "cancel", "usual", "search"]}
    assert (verdict := verify(kernel, torch.sin, **settings)).ok
    assert words in str(verdict)
    assert checks_of(verify(kernel, torch.sin, promises=[promise], **settings)) == {promise}
    assert verify(lambda x: x * 2, lambda x: x + x, promises=[promise], **settings).ok


def test_a_silent_fallback_is_shown():
    def falls_back(x):
        return F.gelu(x.contiguous()) if not x.is_cuda else None

    assert "only calls the stock op" in str(alone(falls_back, F.gelu, (randn(16, 64),)))
    assert "does work of its own" in str(alone(rounding_once(F.gelu), F.gelu, (randn(16, 64),), dtype="bf16"))


def test_an_offset_that_overflows_is_found_on_request(monkeypatch):
    def wraps(x, weight):
        return rms_norm(x.flatten()[torch.arange(x.numel()) % 2**17].view(x.shape), weight)

    args, promises = (randn(16, 64), randn(64)), ["past_int32"]
    assert "it needs an accelerator" in str(alone(wraps, rms_norm, args, promises=promises))
    monkeypatch.setattr(batches, "_NO_ACCELERATORS", ())
    monkeypatch.setattr(batches, "_INT32", 2**17)
    assert checks_of(alone(wraps, rms_norm, args, promises=promises)) == {"past_int32"}
    assert alone(rms_norm, rms_norm, args, promises=promises).ok


def test_a_missing_gradient_is_called_none():
    def kernel(x, weight):
        return rms_norm(x, weight if x.requires_grad else weight.detach() + 0 * torch.ones(1, requires_grad=True))

    (failure,) = alone(kernel, rms_norm, (randn(16, 64), randn(64))).failures
    assert (failure.check, "weight.grad is None" in failure.message) == ("frozen", True)
