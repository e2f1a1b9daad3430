"""Kernels with a generator of their own are judged by their distribution."""

import functools

import pytest
import torch
import torch.nn.functional as F

from conformance import Judge, verify
from conformance.oracle import distribution

from .support import alone, text_of

pytestmark = pytest.mark.usefixtures("seeded")
OWN = torch.Generator()


@pytest.fixture(autouse=True)
def _own_generator():
    OWN.manual_seed(1)


def uniform(*shape):
    return torch.rand(shape, generator=OWN)


def by_inverse(weights, rows_share=False):
    sums = weights.double().cumsum(-1)
    drawn = (1 - uniform(1 if rows_share else len(sums), 1)) * sums[:, -1:]
    return torch.searchsorted(sums.contiguous(), drawn)[:, 0]


def top_k(logits, k=8):
    values, indices = logits.float().topk(min(k, logits.shape[-1]))
    return indices.gather(-1, torch.multinomial(values.softmax(-1), 1))[:, 0]


def top_k_kernel(logits, k=8, more=0, temperature=1, **how):
    """It keeps all that are tied with the last one."""
    least = logits.topk(min(k + more, logits.shape[-1])).values[:, -1:]
    return by_inverse((logits.float() / temperature).masked_fill(logits < least, -torch.inf).softmax(-1), **how)


def top_p(logits, p=0.9):
    ordered, indices = logits.float().softmax(-1).sort(descending=True)
    return indices.gather(-1, torch.multinomial(ordered * (ordered.cumsum(-1) - ordered < p), 1))[:, 0]


def top_p_kernel(logits, p=0.9, keeps_the_last=True):
    ordered, indices = logits.float().softmax(-1).sort(descending=True, stable=True)
    kept = ordered.cumsum(-1) - ordered * keeps_the_last < p
    kept[:, 0] = True
    return indices.gather(-1, by_inverse(ordered * kept)[:, None])[:, 0]


def min_p_by_gumbel(logits, p=0.1):
    weights = logits.float().softmax(-1)
    return (
        weights * (weights >= p * weights.amax(-1, keepdim=True)) / torch.empty_like(weights).exponential_()
    ).argmax(-1)


def min_p_kernel(logits, p=0.1, is_relative=True):
    weights = logits.float().softmax(-1)
    largest = weights.amax(-1, keepdim=True)
    return by_inverse(weights * (weights >= (p * largest if is_relative else largest.clamp(max=p))))


def stochastically(x):
    return (
        ((x.view(torch.int32) + torch.randint(2**16, x.shape, dtype=torch.int32)) & -(2**16)).view(x.dtype).bfloat16()
    )


def stochastic_kernel(x, bits=16):
    noise = (uniform(*x.shape) * 2**bits).int()
    return ((x.contiguous().view(torch.int32) + noise) & -(2**16)).view(x.dtype).bfloat16()


def dropout(x, p=0.1):
    return F.dropout(x, p)


class Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, p, rate, scale, redraws):
        ctx.draw = lambda: (uniform(*x.shape) >= rate * p) * (1 / (1 - p) if scale else 1)
        ctx.mask, ctx.redraws = ctx.draw(), redraws
        return (x * ctx.mask).to(x.dtype)

    @staticmethod
    def backward(ctx, upstream):
        return (upstream * (ctx.draw() if ctx.redraws else ctx.mask)).to(upstream.dtype), None, None, None, None


def dropout_kernel(x, p=0.1, rate=1, scale=True, redraws=False):
    return Dropout.apply(x, p, rate, scale, redraws)


def logits():
    return ((torch.randn(16, 64) * 2).bfloat16(),)


def activations():
    return (torch.randn(16, 64).bfloat16().requires_grad_(),)


# With the example, the kernel, and the changes that spoil that.
SAMPLERS = {
    top_k: (logits, top_k_kernel, [{"more": 1}, {"more": -1}, {"temperature": 1.3}, {"rows_share": True}]),
    top_p: (logits, top_p_kernel, [{"keeps_the_last": False}]),
    min_p_by_gumbel: (logits, min_p_kernel, [{"is_relative": False}]),
    stochastically: (lambda: (torch.randn(16, 64),), stochastic_kernel, [{"bits": 15}, {"bits": 0}]),
    dropout: (activations, dropout_kernel, [{"rate": 1.1}, {"scale": False}, {"redraws": True}]),
}


@pytest.mark.parametrize("reference", SAMPLERS, ids=lambda each: each.__name__)
def test_a_sound_sampler_passes(reference):
    example, kernel, _ = SAMPLERS[reference]
    assert (verdict := verify(kernel, reference, example(), effort=0.01)).ok, verdict
    assert "judged by its distribution" in text_of(verdict)


@pytest.mark.parametrize(("reference", "fault"), [(each, fault) for each in SAMPLERS for fault in SAMPLERS[each][2]])
def test_a_faulty_sampler_fails(reference, fault):
    example, kernel, _ = SAMPLERS[reference]
    verdict = Judge(reference, example(), stress=False)(functools.partial(kernel, **fault), first=True)
    assert [each.check for each in verdict.failures][:1] == ["backward" if "redraws" in fault else "forward"], verdict


def test_one_token_that_the_reference_cannot_give_fails():
    calls = iter(range(10**6))

    def once_in_a_while(x):
        return x.argmin(-1) if next(calls) == 500 else top_k_kernel(x)

    assert "values that the reference cannot give" in text_of(alone(once_in_a_while, top_k, logits()))


def test_a_seed_among_the_arguments_is_varied_and_one_inside_the_kernel_is_a_fault():
    def seeded(x, seed):
        OWN.manual_seed(seed)
        return top_k_kernel(x)

    args = *logits(), 7
    assert (verdict := alone(seeded, lambda x, seed: top_k(x), args)).ok, verdict
    assert alone(lambda x, seed: seeded(x, 7), lambda x, seed: top_k(x), args).failures


def test_a_generator_among_the_arguments_is_left_as_it_was():
    def noisy(x, generator):
        return x + torch.rand(x.shape, generator=generator)

    before = OWN.get_state()
    assert alone(lambda *args: noisy(*args), noisy, (torch.randn(4, 8), OWN)).ok
    assert OWN.get_state().equal(before)


def test_the_stated_chance_bounds_that_of_a_false_alarm():
    """With elements that depend on each other, as the test allows."""
    key, p_values = ("output", "x"), []
    for _ in range(200):
        own, true = ({key: (torch.rand(4, 2, 64) + torch.rand(64) > 1).double()} for _ in range(2))
        p_values.append(distribution.differences(distribution.excesses(own, true, {key: 0}))[0].p_value)
    assert min(p_values) < 1
    assert sum(each < 0.05 for each in p_values) <= 10
