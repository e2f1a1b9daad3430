"""Stores past the end of a tensor that the kernel has made. These stay within what malloc rounds a size up to."""

import ctypes

import pytest
import torch

from conformance import verify

from .support import checks_of

pytestmark = pytest.mark.usefixtures("seeded")


def stored(values, make, vector):
    """In whole vectors of so many bytes, as a kernel without a mask does."""
    out, padded = make(values), torch.cat([values.flatten(), values.new_ones(4)])
    ctypes.memmove(out.data_ptr(), padded.data_ptr(), -(-values.nbytes // vector) * vector)
    return out


def empty(like):
    return torch.empty(like.shape, dtype=like.dtype)


def doubling(make=empty, forward=1, backward=1):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return stored(2 * x, make, forward)

        @staticmethod
        def backward(ctx, gradient):
            return stored(2 * gradient, make, backward)

    return Double.apply


@torch.library.custom_op("margins::double", mutates_args=())
def registered(x: torch.Tensor, vector: int) -> torch.Tensor:
    return stored(2 * x, empty, vector)


registered.register_fake(lambda x, vector: empty(x))


def verdict_on(kernel, shape=(8, 16), grad=True, **options):
    x = torch.randn(shape, dtype=torch.bfloat16, requires_grad=grad)
    return verify(kernel, lambda x: 2 * x, (x,), effort=0.1, **options)


@pytest.mark.parametrize("make", [empty, lambda t: t.new_zeros(t.shape), lambda t: torch.empty_like(t.contiguous())])
def test_a_store_that_keeps_within_its_tensor_passes(make):
    verdict = verdict_on(doubling(make))
    assert (verdict.ok, "in_bounds" in str(verdict)) == (True, True), verdict
    assert not [each for each in verdict.untried if ".py:" in each.name]


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_whole_vector_at_a_ragged_end_fails(phase):
    verdict = verdict_on(doubling(**{phase: 8}))
    assert checks_of(verdict) == {"in_bounds"}, verdict
    assert f"{phase} writes past the end of its own bf16 tensor of shape [" in verdict.failures[0].message


def test_no_ragged_call_lacks_its_margin_while_a_failure_is_explained():
    def make(like):
        out = empty(like)
        unguarded.extend([like.shape] * (like.nbytes % 8 and out.untyped_storage().nbytes() == out.nbytes))
        return out

    unguarded = []
    assert (checks_of(verdict_on(doubling(make, forward=8))), unguarded) == ({"in_bounds"}, [])


def test_so_it_does_on_the_example_alone():
    assert checks_of(verdict_on(doubling(forward=8), shape=(3, 5), stress=False)) == {"in_bounds"}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("vector", "failed"), [(1, set()), (8, {"in_bounds"})])
def test_what_a_custom_operator_makes_has_margins_too(vector, failed, compiled):
    def kernel(x):
        return registered(x, vector)

    kernel = torch.compile(kernel, backend="eager", fullgraph=True) if compiled else kernel
    assert checks_of(verdict_on(kernel, shape=(3, 5), grad=False, stress=False)) == failed


def test_a_buffer_that_an_operator_resizes_is_no_overrun():
    def kernel(x):
        return stored(torch.mul(x, 2, out=torch.empty(1, dtype=x.dtype).resize_(0)), empty, 1)

    assert (verdict := verdict_on(kernel, grad=False)).ok, verdict


def test_an_operator_that_breaks_inside_such_a_kernel_is_still_no_refusal():
    def kernel(x):
        (x.long() if len(x) == 1 else x).softmax(-1)
        return stored(2 * x, empty, 1)

    assert checks_of(verdict_on(kernel, grad=False)) == {"runs"}


def test_a_kernel_of_pytorchs_operators_runs_unwatched():
    verdict = verdict_on(lambda x: torch.zeros_like(x).add_(x, alpha=2), stress=False)
    assert (verdict.ok, "in_bounds" in str(verdict)) == (True, False)
