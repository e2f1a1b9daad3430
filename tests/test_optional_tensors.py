"""Tensors for an argument that the example leaves at None."""

import functools

import pytest
import torch
import torch.nn.functional as F

from conformance import verify

from .plain_kernels import randn

pytestmark = pytest.mark.usefixtures("seeded")
EFFORT = {"effort": 0.2}


def read(tensor, *shape):
    """As through a pointer, whatever shape it has. Past its end lies garbage."""
    count = torch.Size(shape).numel()
    return F.pad(tensor.flatten().float(), (0, count), value=9.0)[:count].view(shape)


def gated(x, bias=None):
    return F.silu(x if bias is None else x + bias)


def weights(scores, mask=None):
    return (scores if mask is None else scores.masked_fill(mask, -torch.inf)).softmax(-1)


def reasons(verdict):
    return {each.name: each.reason for each in verdict.untried}


@pytest.mark.parametrize("axes", [(2,), (1, 2), (0, 2), ()])
def test_a_kernel_may_read_any_shape_that_the_reference_broadcasts(axes):
    def kernel(x, bias=None):
        return gated(x, bias if bias is None else read(bias, *(n if d in axes else 1 for d, n in enumerate(x.shape))))

    verdict = verify(kernel, gated, (torch.randn(3, 5, 16),), **EFFORT)
    assert verdict.ok, verdict
    assert "was a tensor only at the example's sizes" in reasons(verdict)["bias"]


def test_a_bias_that_is_added_too_late_fails_and_gives_its_arguments():
    def kernel(x, bias=None):
        return F.silu(x) if bias is None else F.silu(x) + read(bias, x.shape[-1])

    failure = verify(kernel, gated, (torch.randn(8, 16),), **EFFORT).failures[0]
    assert failure.when == ("bias is a random tensor of shape [8, 16]",)
    assert not torch.allclose(*(each(*failure.args, **failure.kwargs) for each in (kernel, gated)), atol=0.01)


@pytest.mark.parametrize("use", [lambda x, other: x + other, lambda x, other: x * other[:, None]])
def test_no_wrong_shape_makes_a_tensor_far_larger_than_the_example(use):
    made = []

    def reference(x, other=None):
        result = x * 1 if other is None else use(x, other)
        made.append(result.numel() * (other is not None))
        return result

    def kernel(x, other=None):
        return x * 1

    assert not verify(kernel, reference, (x := torch.randn(32, 1024),), **EFFORT).ok
    assert max(made) <= 8 * x.numel()


def weighted_loss(x, weight=None):
    return (x.square() if weight is None else x.square() * weight).mean()


def masked_loss(x, mask=None):
    return weighted_loss(x, mask)


@pytest.mark.parametrize("reference", [weighted_loss, masked_loss])
def test_ignoring_it_fails_even_where_a_mean_would_take_any_shape_and_ones_would_change_nothing(reference):
    @functools.wraps(reference)
    def kernel(x, *ignored, **also_ignored):
        return reference(x)

    (when,) = verify(kernel, reference, (torch.randn(3, 5, 16),), **EFFORT).failures[0].when
    assert "tensor of shape [3, 5, 16]" in when


def test_a_kernel_may_count_on_a_sign_that_only_larger_values_bring_out():
    def reference(logits, heat=None):
        return (logits if heat is None else logits * heat[:, None]).softmax(-1)

    def kernel(logits, heat=None):
        powers = ((logits - logits.amax(-1, keepdim=True)) * (1 if heat is None else heat[:, None])).exp()
        return powers / powers.sum(-1, keepdim=True)

    assert (verdict := verify(kernel, reference, (torch.randn(8, 32),))).ok, verdict


def test_its_gradient_is_judged():
    def kernel(x, bias=None):
        return gated(x, bias if bias is None else 2 * bias - bias.detach())

    failure = verify(kernel, gated, (randn(8, 16),), **EFFORT).failures[0]
    assert (failure.check, "that needs a gradient" in failure.when[0]) == ("backward", True)


@pytest.mark.parametrize("is_ignored", [False, True])
def test_a_mask_may_count_on_padding_but_is_not_ignored(is_ignored):
    def kernel(scores, mask=None):
        if mask is None or is_ignored:
            return weights(scores)
        return weights(scores, torch.arange(scores.shape[-1]) >= (1 - read(mask, *scores.shape)).sum(-1, keepdim=True))

    assert verify(kernel, weights, (torch.randn(8, 16),), **EFFORT).ok != is_ignored


def test_a_kernel_may_refuse_it_or_write_to_it():
    def refusing(x, bias=None):
        assert bias is None
        return gated(x)

    def writing(x, bias=None):
        return gated(x) if bias is None else F.silu(bias.add_(x))

    verdicts = [verify(each, gated, (torch.randn(8, 16),), **EFFORT) for each in (refusing, writing)]
    assert all(each.ok for each in verdicts), verdicts
    assert "the kernel does not take it" in reasons(verdicts[0])["bias"]


@pytest.mark.parametrize(
    "use",
    [
        lambda x, lengths: x * (torch.arange(x.shape[1]) < lengths[:, None]),
        lambda x, state: x + state[:, -3:].flatten(1) @ torch.ones(3, 1),  # no axis has its true length
    ],
)
def test_nothing_is_invented_where_its_form_is_not_known(use):
    def reference(x, other=None):
        return x * 1 if other is None else use(x, other)

    def kernel(x, other=None):
        return x * (1 if other is None else 0)

    verdict = verify(kernel, reference, (torch.randn(8, 16),), **EFFORT)
    assert verdict.ok, verdict
    assert "it is always None" in reasons(verdict)["other"]
