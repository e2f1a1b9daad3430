"""A kernel that refuses most sizes, or most dtypes, is still tried on those that it takes."""

import pytest
import torch

from conformance import Judge, verify
from conformance.checking.search.demands import Demands
from conformance.results.failure import Skip
from conformance.spec.room import Room
from conformance.spec.space import LENGTH_CLASSES

pytestmark = pytest.mark.usefixtures("seeded")
LENGTHS = [each for members in LENGTH_CLASSES.values() for each in members]


def learnt(usual, takes):
    demands, skip = Demands(usual, Room()), Skip(kind="profile", name="", reason="refused")
    demands.learn(dict.fromkeys(usual, LENGTHS), lambda some: None if takes(**usual | demands.met(some)) else skip)
    return demands


def test_the_demands_of_grouped_causal_attention_are_learnt():
    def takes(queries, heads, width, keys, key_heads, value_width):
        return queries <= keys and heads % key_heads == 0 and width == value_width in (64, 128)

    usual = {"queries": 32, "heads": 8, "width": 128, "keys": 128, "key_heads": 2, "value_width": 128}
    demands = learnt(usual, takes)
    assert demands.shortest == {"queries": 2, "heads": 2, "width": 64, "keys": 2, "key_heads": 2}
    met = demands.met({"queries": 1031, "heads": 17, "key_heads": 5, "width": 64})
    assert met == {"queries": 1031, "keys": 1031, "heads": 20, "key_heads": 5, "width": 64, "value_width": 64}
    assert [each for each in (1, 32, 64, 192, 256) if demands.refusal_of("width", each)] == [32, 256]


def test_a_width_takes_its_scales_along():
    demands = learnt({"width": 512, "ours": 4, "theirs": 4}, lambda width, ours, theirs: ours == theirs == width / 128)
    assert demands.met({"width": 1152}) == {"width": 1152, "ours": 9, "theirs": 9}


@pytest.mark.parametrize("tile", [128, 2**20])
def test_a_refused_width_is_doubled_beside_the_other_sizes_of_the_example(tile):
    def reference(q, k):
        return torch.einsum("thd,cd->thc", q, k).softmax(-1) @ k

    def kernel(q, k):
        assert len(k) == -(-len(q) // 64)
        return reference(q, k) * ((torch.arange(q.shape[-1]) < tile) | (q[..., 0].numel() < 4096))

    assert verify(kernel, reference, (torch.randn(256, 16, 64), torch.randn(4, 64)), effort=0.5).ok == (tile > 128)


def causal(q, k, v):
    hidden = torch.ones(len(q), len(k), dtype=torch.bool).triu(len(k) - len(q) + 1)
    return (q @ k.T / 8).masked_fill(hidden, -torch.inf).softmax(-1) @ v


def many_queries(bad):
    def kernel(q, k, v):
        assert all([q.shape[1] in (64, 128), k.shape == v.shape, len(q) <= len(k)])
        return causal(q.flip(0) if bad and len(q) > 300 else q, k, v)

    return kernel, causal, (torch.randn(16, 128), torch.randn(32, 128), torch.randn(32, 128))


def scaled_sums(x, scales):
    return (x * scales.repeat_interleave(32, 1)[:, : x.shape[1]]).sum(1)


def many_scales(bad):
    def kernel(x, scales):
        assert x.shape[1] == 32 * scales.shape[1]
        return scaled_sums(x[:, :512] if bad else x, scales)

    return kernel, scaled_sums, (torch.randn(8, 128), torch.randn(8, 4))


def paged_sums(cache, table, lengths):
    return torch.stack([cache[row].flatten(0, 1)[:n].sum(0) for row, n in zip(table, lengths.tolist(), strict=True)])


def many_pages(bad):
    def kernel(cache, table, lengths):
        assert cache.shape[1] == 16
        return paged_sums(cache, table[:, :32] if bad else table, lengths)

    return kernel, paged_sums, (torch.randn(40, 16, 8), torch.randint(40, (3, 16)), torch.tensor([200, 17, 256]))


def weight_read_as_half(bad):
    def kernel(x, w):
        return x * (w.contiguous().view(x.dtype)[: len(w)] if bad else w)

    return kernel, torch.mul, (torch.randn(16, 64).bfloat16(), torch.randn(64).bfloat16())


def indices_read_as_int32(bad):
    def kernel(table, rows):
        return table[rows.contiguous().view(torch.int32)[: len(rows)] if bad else rows]

    return kernel, lambda table, rows: table[rows], (torch.randn(40, 8), torch.randint(40, (12,), dtype=torch.int32))


@pytest.mark.parametrize(
    ("make", "needs"),
    [
        (many_queries, "rows is"),
        (many_scales, "width is"),
        (many_pages, "table_dim1 is"),
        (weight_read_as_half, "w is given in fp32"),
        (indices_read_as_int32, "rows is given in int64"),
    ],
)
def test_a_fault_behind_a_kernels_demands_is_found(make, needs):
    assert needs in verify(*make(bad=True)).diagnosis()
    assert (sound := verify(*make(bad=False), effort=0.3)).ok, sound


def test_a_kernel_may_break_on_a_wider_dtype():
    def kernel(x):
        return {torch.bfloat16: torch.tanh}[x.dtype](x)

    verdict = verify(kernel, torch.tanh, (torch.randn(16, 64).bfloat16(),), effort=0.05)
    assert verdict.ok
    assert "KeyError" in {each.name: each.reason for each in verdict.untried}["recast"]


def test_a_wider_dtype_may_mean_what_it_means_to_the_reference():
    def saturated(x):
        return x.masked_fill(x > 0, torch.finfo(x.dtype).eps ** -0.5)

    verdict = verify(lambda x: saturated(x), saturated, (torch.randn(16, 64).bfloat16(),), effort=0.05)
    assert verdict.ok, verdict


def test_the_mean_of_equal_values_need_not_be_exact():
    def norm(x, mean):
        return (x - mean) * ((x - mean).square().mean(-1, keepdim=True) + 1e-6).rsqrt()

    x = torch.randn(8, 300)
    x[:4] = torch.tensor([1.7, 0.3, 2.9, -1.1])[:, None]
    kernel, reference = (lambda x: norm(x, (x / 300).sum(-1, keepdim=True))), lambda x: norm(x, x.mean(-1, True))
    assert (kernel(x)[:4].abs() > 1e-4).any()
    assert (verdict := verify(kernel, reference, (x,), stress=False)).ok, verdict


def test_an_aligned_kernel_gets_the_values_of_the_profiles_that_it_refuses():
    def kernel(x):
        assert x.shape[1] % 64 == 0
        return x.unflatten(1, (4, -1)).sum(2).sum(1) if x.shape[1] > 512 else x.sum(1)

    verdict = verify(kernel, lambda x: x.sum(1), (torch.randn(16, 64).bfloat16(),))
    assert 'the values are those of "cancel_width"' in verdict.diagnosis()


def channels_last(x, w):
    assert x.stride(1) == 1 or x.shape[1] == 1
    return x * w[:, None]


def test_every_input_keeps_the_memory_order_of_the_example():
    args = torch.randn(2, 12, 16).transpose(1, 2), torch.randn(16)
    verdict = verify(channels_last, lambda x, w: x * w[:, None], args, effort=0.1)
    assert verdict.ok, verdict
    assert "zero_rows" in verdict.settings[0].cell.profiles


@pytest.mark.parametrize("first", [False, True])
def test_a_refusal_among_mixed_dtypes_ends_neither_the_profiles_nor_the_search(first):
    def kernel(x, w):
        assert x.abs().max() < 1000
        return (x * w).to(x.dtype) * (1 + (len(x) == 3))

    args = torch.randn(16, 64).bfloat16(), torch.randn(64, requires_grad=True)
    verdict = Judge(lambda x, w: (x * w).to(x.dtype), args)(kernel, first=first)
    assert "rows is 3" in verdict.diagnosis()


def test_results_at_the_end_of_the_dtypes_range_leave_every_input_in():
    def without_negatives(x):
        return x.masked_fill(x < 0, torch.finfo(x.dtype).min)

    def kernel(x):
        return without_negatives(x if len(x) < 100 else -x)

    assert "rows is" in verify(kernel, without_negatives, (torch.randn(16, 64).half(),)).diagnosis()
