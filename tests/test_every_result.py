"""Whatever the reference returns or writes is compared, and a sound kernel is not blamed for its form."""

import collections
import dataclasses
from collections.abc import MutableMapping

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from conformance import verify

from .plain_kernels import randn, rounding_once
from .support import alone, checks_of, not_judged, text_of

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("seeded")]
FEW_SHAPES = ["usual", "odd", "long", "many", "cancel", "masked", "search"]


def wrong_tensors(verdict):
    return {each.tensor for each in verdict.failures}


def halving_the_gradient(tensor):
    return (tensor + tensor.detach()) / 2


def test_an_imaginary_part_and_its_gradient_are_judged():
    def by_matrix(x):
        angles = torch.outer(torch.arange(32), torch.arange(17)).double() * (-2 * torch.pi / 32)
        return torch.complex((x.double() @ angles.cos()).float(), (x.double() @ angles.sin()).float())

    args = (randn(16, 32),)
    assert alone(by_matrix, torch.fft.rfft, args).ok
    assert alone(torch.fft.rfft, by_matrix, args).ok
    assert checks_of(alone(lambda x: by_matrix(x).conj(), torch.fft.rfft, args)) == {"forward", "backward"}


class Slotted:
    __slots__ = ("state",)

    def __init__(self, state):
        self.state = state


class Plain:
    def __init__(self, state):
        self.inner, self.itself = {"deep": [state]}, self


class Proxy(MutableMapping):
    def __init__(self, state):
        self._data = {"state": state}

    __getitem__ = lambda self, key: self._data[key]  # noqa: E731
    __setitem__ = lambda self, key, value: self._data.__setitem__(key, value)  # noqa: E731
    __delitem__ = lambda self, key: self._data.__delitem__(key)  # noqa: E731
    __iter__ = lambda self: iter(self._data)  # noqa: E731
    __len__ = lambda self: len(self._data)  # noqa: E731


class Dotted(dict):
    __getattr__ = dict.__getitem__

    def __init__(self, state):
        super().__init__(state=state)


class Row(list):
    def __init__(self, state):
        super().__init__([state])
        self.label = "row"


@dataclasses.dataclass(frozen=True)
class Derived:
    given: dataclasses.InitVar[torch.Tensor]
    state: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self, given):
        object.__setattr__(self, "state", given)


CONTAINERS = {
    Slotted: lambda it: it.state,
    Plain: lambda it: it.itself.inner["deep"][0],
    Proxy: lambda it: it["state"],
    Dotted: lambda it: it.state,
    Row: lambda it: it.label and it[0],
    Derived: lambda it: it.state,
    collections.namedtuple("Pair", "state other", defaults=[None]): lambda it: it.state,
    lambda state: collections.deque([state], 2): lambda it: it[0],
}


@pytest.mark.parametrize("container", CONTAINERS, ids=lambda each: each.__name__)
def test_a_tensor_in_any_container_is_judged_as_a_result_and_as_an_argument(container):
    def giving(factor):
        return lambda x: (x + 1, container(x * factor))

    assert alone(giving(2), giving(2), (randn(8, 32),)).ok
    assert checks_of(alone(giving(3), giving(2), (randn(8, 32),))) == {"forward", "backward"}
    read, args = CONTAINERS[container], (container(x := randn(8, 32)),)
    assert alone(lambda it: read(it) + read(it), lambda it: 2 * read(it), args, dtype="bf16").ok
    assert checks_of(alone(lambda it: 2 * halving_the_gradient(read(it)), lambda it: 2 * read(it), args)) == {
        "backward"
    }
    assert read(args[0]) is x


@pytest.mark.parametrize("hide", [lambda y: lambda: y, lambda y: (each for each in [y])], ids=["closure", "generator"])
def test_a_result_that_cannot_be_looked_into_is_no_pass(hide):
    def reference(x):
        return x + 1, hide(x * 2)

    assert "cannot look into output[1]" in not_judged(alone(reference, reference, (randn(8, 32),)))
    assert "forward" in checks_of(alone(lambda x: reference(2 * x), reference, (randn(8, 32),)))


def test_what_the_reference_writes_into_an_argument_is_compared_without_being_named():
    def store(x, cache, slots, filled):
        cache[slots] = x
        filled += len(x)

    def uncounted(x, cache, slots, filled):
        cache.index_copy_(0, slots, x)

    args = torch.randn(4, 32), torch.zeros(12, 32), torch.tensor([3, 9, 0, 5]), torch.tensor(0)
    assert verify(store, store, args, dtype="bf16", skip=FEW_SHAPES).ok
    assert wrong_tensors(verdict := alone(uncounted, store, args)) == {"filled"}
    assert "the reference writes into cache, filled" in text_of(verdict)
    assert not args[1].any()


class Cache:
    def __init__(self):
        self.keys, self.length = [], 0


def test_what_the_reference_adds_to_an_object_is_compared():
    def appending(factor=1, count=len):
        def step(x, cache):
            cache.keys.append(x * factor)
            cache.length += count(x)
            return x.sin()

        return step

    args = torch.randn(4, 32), Cache()
    assert alone(appending(), appending(), args).ok
    assert wrong_tensors(alone(appending(factor=2), appending(), args)) == {"cache.keys[0]"}
    assert wrong_tensors(alone(appending(count=lambda x: 1), appending(), args)) == {"cache.length"}
    assert (args[1].keys, args[1].length) == ([], 0)


def test_an_argument_that_the_reference_leaves_alone_is_said_to_be_scratch_space():
    args = torch.randn(2, 8, 32).unbind()
    verdict = alone(lambda x, work: work.copy_(x).sin(), lambda x, work: x.sin(), args, in_place=["work"])
    assert (verdict.ok, "work counts as scratch space" in text_of(verdict)) == (True, True)


def test_the_gradient_of_a_captured_weight_is_judged():
    class Scales(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            return gradient * weight, (gradient * x)[:1024].sum(0)

    gain, args = randn(8), (torch.randn(16, 8),)
    twin = gain.detach().clone().requires_grad_()
    assert alone(lambda x: Scales.apply(x, twin), lambda x: x * gain, args).ok
    verdict = verify(lambda x: Scales.apply(x, gain), lambda x: x * gain, args, skip=["many"])
    assert {(each.profile, each.tensor) for each in verdict.failures} == {("odd_rows", "gain"), ("long_rows", "gain")}
    assert (gain.grad, twin.grad) == (None, None)


def test_a_module_among_the_arguments_is_cast_and_has_its_gradients_judged():
    def kernel(through):
        return lambda x, layer: F.linear(x, through(layer.weight), layer.bias)

    args = randn(16, 32), nn.Linear(32, 16)
    assert verify(kernel(torch.clone), lambda x, layer: layer(x), args, dtype="bf16", skip=FEW_SHAPES).ok
    assert wrong_tensors(alone(kernel(halving_the_gradient), lambda x, layer: layer(x), args)) == {"layer.weight"}
    assert (args[1].weight.dtype, args[1].weight.grad) == (torch.float32, None)


def test_a_hash_is_compared_to_its_last_bit():
    def hashing(last_bit):
        return lambda x, ids: (x * 2, ids * 6364136223846793005 | last_bit)

    args = torch.randn(4, 8), 2 * torch.randint(1000, 2000, (4,))
    assert alone(hashing(0), hashing(0), args).ok
    (failure,) = alone(hashing(1), hashing(0), args).failures
    assert any(f"got {each + 1}, expected {each} " in failure.message for each in hashing(0)(*args)[1].tolist())


def test_indices_may_be_int32_but_must_fit():
    args = torch.randn(4, 8), torch.tensor([2**31 + 5])
    assert alone(lambda x, _: x.topk(2).indices.int(), lambda x, _: x.topk(2).indices, args).ok
    assert checks_of(alone(lambda x, at: (x.argmax(-1) + at).int(), lambda x, at: x.argmax(-1) + at, args)) == {
        "forward"
    }


def test_the_sign_of_an_infinity_is_judged():
    class Unsigned(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, gradient: 2 * gradient.where(gradient.isfinite(), gradient.abs()))

    args = (randn(8, 32),)
    for kernel in (lambda x: 2 * x.where(x.isfinite(), x.abs()), Unsigned.apply):
        failure = alone(kernel, lambda x: 2 * x, args).failures[0]
        assert (failure.check, failure.severity) == ("nan_and_inf", "extreme")
        assert "with -inf in" in failure.message


def last_of_the_tied(x, k):
    return x.shape[-1] - 1 - x.flip(-1).sort(stable=True, descending=True).indices[..., :k]


@pytest.fixture
def tied():
    """Every row has its largest value at 3, 7 and 20."""
    return torch.randn(64, 32).index_fill_(1, torch.tensor([3, 7, 20]), 9)


@pytest.mark.parametrize(
    "finish",
    [
        torch.clone,
        lambda at: at.int().T + 100,
        lambda at: torch.cat([at[:8], at[8:]]),
        lambda at: at.new_zeros(64, 2).copy_(at),
    ],
    ids=["as it is", "cast and shifted", "joined", "copied"],
)
def test_at_a_tie_an_index_may_be_any_of_the_tied_ones_and_no_other(tied, finish):
    def judged(*picked):
        def kernel(x):
            at = last_of_the_tied(x, 2)
            at[5] = at.new_tensor(picked) if x.equal(tied) else at[5]
            return finish(at)

        return alone(kernel, lambda x: finish(x.topk(2).indices), (tied,), skip=["nan_and_inf"]).ok

    assert judged(20, 3)
    assert [judged(*each) for each in ((20, 4), (7, 7), (3, 32), (-1, 3))] == [False] * 4


def test_an_index_that_cannot_be_followed_must_still_be_in_range_and_distinct(tied):
    def reference(x):
        return x.topk(2).indices.sort().values

    def judged(spoil):
        return alone(lambda x: spoil(last_of_the_tied(x, 2).sort().values), reference, (tied,)).ok

    assert judged(torch.clone)
    assert not judged(lambda at: at.where(at != 20, 32))
    assert not judged(lambda at: at.where(at != 20, 7))


def test_a_pooled_index_must_lie_in_its_window():
    def pooled(x):
        return F.max_pool2d(x, 2, return_indices=True)[1]

    args = (torch.ones(1, 8, 8),)
    assert alone(lambda x: pooled(x) + 9 * (x == 1).all(), pooled, args).ok
    assert not alone(lambda x: pooled(x) + 2 * (x == 1).all(), pooled, args).ok


def test_near_ties_in_two_stages_of_routing_are_excused():
    def route(x, w):
        scores = (x @ w).sigmoid()
        groups = scores.unflatten(-1, (4, 8)).topk(2).values.sum(-1).topk(2).indices
        allowed = torch.zeros(len(x), 4, dtype=torch.bool).scatter_(1, groups, True).repeat_interleave(8, 1)
        return scores.masked_fill(~allowed, 0).topk(4).indices

    args = torch.randn(512, 16), torch.randn(16, 32) / 4
    assert alone(route, route, args, dtype=["bf16", "fp16"]).ok
    assert not alone(lambda x, w: (x @ w).topk(4).indices, route, args, dtype="bf16").ok


def test_a_result_whose_shape_follows_the_values_is_judged():
    def kept(x):
        return x[x.sum(-1) > 0].exp(), (x > 1).nonzero()

    assert verify(kept, kept, (randn(16, 8),), skip=FEW_SHAPES).ok
    assert "forward" in checks_of(alone(lambda x: kept(x - 0.5), kept, (randn(16, 8),)))


def test_a_shape_that_rests_on_a_near_tie_is_no_ground_for_blame():
    def above(x, w):
        return (y := x @ w)[y > 1]

    args = torch.randn(64, 32), torch.randn(32, 64)
    assert "within rounding of a threshold" in not_judged(alone(above, above, args, dtype="bf16"))
    assert alone(rounding_once(above), above, args, dtype="fp32").ok
    assert "forward" in checks_of(alone(lambda x, w: 2 * above(x, w), above, args, dtype="bf16"))
