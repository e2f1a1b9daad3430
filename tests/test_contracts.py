"""Derived inputs keep to the structure that an example shows, and lose no sizes over it."""

from dataclasses import replace
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from conformance import Judge, verify
from conformance.api.judge import Occasion
from conformance.deriving.integers import Indices
from conformance.deriving.lengths import Capacity
from conformance.deriving.levels import lengths_at
from conformance.spec.room import Bound, Room

from .plain_kernels import randn
from .support import alone, seeded_examples, text_of

pytestmark = pytest.mark.usefixtures("seeded")
QUICK = {"effort": 0.1}


def seen_by_the_kernel(reference, args, note):
    seen = set()

    def kernel(*args):
        seen.add(note(*args))
        return reference(*args)

    assert (verdict := verify(kernel, reference, args, **QUICK)).ok, verdict
    return seen


@pytest.mark.parametrize(
    ("gate", "assumed", "words"),
    [
        (F.logsigmoid, lambda g: g <= 0, "never positive"),
        (torch.sigmoid, lambda g: (g >= 0) & (g <= 1), "between 0 and 1"),
    ],
)
def test_a_gate_keeps_its_range_and_the_verdict_says_so(gate, assumed, words):
    args = randn(8, 32), gate(torch.randn(8, 32))
    verdict = verify(lambda x, g: x * g * assumed(g), lambda x, g: x * g, args, **QUICK)
    assert (verdict.ok, f"g: it stays {words}" in text_of(verdict)) == (True, True), verdict


def test_data_from_rand_still_meets_negative_values():
    args = torch.rand(8, 32), torch.randn(32)
    assert verify(lambda x, w: x.abs() * w, lambda x, w: x * w, args, **QUICK).failures


@pytest.mark.parametrize("doubled", [lambda t: t.repeat(1, 2), lambda t: t.repeat_interleave(2, 1)])
def test_a_table_whose_columns_repeat_goes_on_repeating_them(doubled):
    table = doubled(torch.randn(16, 16).cos())
    half = slice(None, None, 2) if table[0, 0] == table[0, 1] else None

    def kernel(x, cos):
        assert x.shape[-1] % 2 == 0
        return x * doubled(cos[:, half or slice(cos.shape[1] // 2)])

    verdict = verify(kernel, lambda x, cos: x * cos, (randn(2, 16, 32), table), **QUICK)
    assert (verdict.ok, "odd_width: the kernel raised" in text_of(verdict)) == (True, True), verdict


def boxes(count):
    corners = torch.rand(count, 2)
    return torch.cat([corners, corners + torch.rand(count, 2) + 0.1], 1)


PATTERNS = {
    "causal": (lambda: torch.ones(16, 16).bool().tril(), lambda t: torch.equal(t, torch.ones_like(t).tril())),
    "strictly lower": (lambda: torch.randn(16, 16).tril(-1), lambda t: not t.triu().any()),
    "symmetric": (lambda: (t := torch.randn(16, 16)) + t.T, lambda t: torch.equal(t, t.mT)),
    "two of four": (
        lambda: torch.randn(8, 32) * torch.tensor([0, 1, 1, 0]).repeat(8),
        lambda t: t.shape[1] % 4 or ((t.reshape(-1, 4) != 0).sum(-1) <= 2).all(),
    ),
    "boxes": (lambda: boxes(20), lambda t: t.shape[1] != 4 or (t[:, :2] <= t[:, 2:]).all()),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_holds_at_every_size(name):
    make, holds = PATTERNS[name]
    args = torch.randn(2, *make().shape), make()
    seen = seen_by_the_kernel(lambda x, t: x * t, args, lambda x, t: (len(t), bool(holds(t))))
    assert ({kept for _, kept in seen}, len(seen) > 3) == ({True}, True)


def test_padding_stays_on_its_side_only_for_a_kernel_that_counts_it():
    def counts(x, mask):
        return (x * (torch.arange(x.shape[1]) < mask.sum(-1, keepdim=True))).sum(-1)

    def skips_after_an_empty_block(x, mask):
        return (x * mask).sum(-1) * (mask[:, :64].any(-1) | (x.shape[1] <= 64))

    args = torch.randn(3, 12), torch.arange(12) < torch.tensor([[12], [7], [3]])
    judge = Judge(lambda x, mask: (x * mask).sum(-1), args)
    assert [judge(each).ok for each in (counts, skips_after_an_empty_block)] == [True, False]


def test_what_a_saved_statistic_restates_is_held_and_the_verdict_says_so():
    args = (x := torch.randn(8, 32)), x.mean(-1)
    centred = Judge(lambda x, mean: x - x.mean(-1, keepdim=True), args, **QUICK)
    verdict = centred(lambda x, mean: x - mean[:, None])
    assert (verdict.ok, "x: the kernel reads mean, which the reference" in text_of(verdict)) == (True, True), verdict
    assert centred(lambda x, mean: x - x[:, :100].mean(-1, keepdim=True)).failures


def test_a_restated_order_holds_the_integers_and_leaves_the_floats_free():
    class Shuffle(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, order, inverse):
            ctx.inverse = inverse
            return x[order]

        @staticmethod
        def backward(ctx, gradient):
            return gradient[ctx.inverse], None, None

    args = randn(12, 32), (order := torch.randperm(12)), order.argsort()
    verdict = verify(Shuffle.apply, lambda x, order, inverse: x[order], args, **QUICK)
    assert (verdict.ok, "odd_width (" in text_of(verdict)) == (True, True), verdict


def test_the_columns_of_a_sparse_matrix_and_aligned_runs_are_held():
    def reference(x, starts, columns, groups):
        sums = [x[columns[a:b]].sum(0) for a, b in pairwise(starts.tolist())]
        return torch.stack(sums), x * groups[:, None]

    dense = (torch.rand(6, 16) < 0.4) | torch.eye(6, 16).bool()
    sparse = F.pad(dense.sum(1).cumsum(0), (1, 0)), dense.nonzero()[:, 1]
    args = torch.randn(16, 24), *sparse, torch.tensor([0] * 5 + [-1] * 3 + [1] * 8)
    seen = seen_by_the_kernel(reference, args, lambda x, *rest: (x.shape[1], all(map(torch.equal, rest, args[1:]))))
    assert ({kept for _, kept in seen}, len(seen) > 3) == ({True}, True)


def test_tokens_that_are_padded_with_the_vocabularys_size_follow_it():
    def reference(logits, tokens):
        return logits - torch.stack([each.bincount(minlength=logits.shape[1])[: logits.shape[1]] for each in tokens])

    args = torch.randn(4, 100), torch.randint(100, (4, 12)).index_fill(1, torch.tensor(11), 100)
    assert seen_by_the_kernel(reference, args, lambda logits, tokens: bool(tokens.max() <= logits.shape[1])) == {True}


def test_distinct_indices_are_drawn_from_billions_without_listing_them():
    bits = torch.randint(2**31, (8, 32))
    drawn = Indices(is_distinct=True, roomy={}).at_level(bits * 2**8, "random", {})
    assert (len(drawn.unique()), bool(drawn.max() > 2**38)) == (256, True)


def test_sorted_indices_stay_sorted():
    args = torch.randn(24, 16), torch.randn(5, 16), torch.randint(5, (24,)).sort().values
    is_sorted = seen_by_the_kernel(lambda x, w, ids: x * w[ids], args, lambda x, w, ids: bool((ids.diff() >= 0).all()))
    assert is_sorted == {True}


def by_pages(cache, table, lengths):
    pages = (table[row, : -(-length // cache.shape[1])] for row, length in enumerate(lengths.tolist()))
    return torch.stack([cache[it].flatten(0, 1)[:n].mean(0) for it, n in zip(pages, lengths.tolist(), strict=True)])


def by_positions(cache, table, lengths):
    page, rows = cache.shape[1], zip(table, map(torch.arange, lengths.tolist()), strict=True)
    return torch.stack([cache[pages[at // page], at % page].mean(0) for pages, at in rows])


@pytest.mark.parametrize("reference", [by_pages, by_positions])
def test_a_cache_grows_with_its_tables_and_the_lengths_with_both(reference):
    """The pages are as many as their slots, the last page is not read, and the lengths rise as offsets would."""
    args = torch.randn(8, 8, 24), torch.arange(8).view(2, 4), torch.tensor([13, 24])

    def note(cache, table, lengths):
        assert len(table.unique()) == table.numel()
        return table.shape[1], int(lengths.max()), bool((lengths.diff() < 0).any())

    pages, longest, falls = map(max, zip(*seen_by_the_kernel(reference, args, note), strict=True))
    assert (pages > 1000, longest > 1000, falls) == (True, True, True)


def test_keys_grow_with_the_queries_that_may_not_outnumber_them():
    def reference(q, k, q_ends, k_ends):
        spans = zip(pairwise(q_ends.tolist()), pairwise(k_ends.tolist()), strict=True)
        return torch.cat([q[a:b] + k[c:d].mean(0) for (a, b), (c, d) in spans])

    def note(q, k, q_ends, k_ends):
        assert (q_ends.diff() <= k_ends.diff()).all()
        return len(q)

    args = torch.randn(24, 8), torch.randn(64, 8), torch.tensor([0, 7, 16, 24]), torch.tensor([0, 20, 37, 64])
    assert seen_by_the_kernel(reference, args, note) >= {1, 768, 1031}


def test_a_batch_as_long_as_the_groups_by_chance_varies_alone():
    def reference(x, scales):
        return (x.unflatten(-1, (scales.shape[1], -1)) * scales[..., None]).flatten(-2)

    args = torch.randn(2, 3, 24), torch.randn(3, 2)
    assert {(7, 2), (2, 1)} <= seen_by_the_kernel(reference, args, lambda x, scales: (len(x), scales.shape[1]))


def test_a_norm_may_miss_the_mean_of_equal_values_by_a_rounding():
    def kernel(x):
        centred = x - x.sum(-1, keepdim=True) * (1 / x.shape[-1])
        return centred * (centred.square().mean(-1, keepdim=True) + 1e-6).rsqrt()

    def reference(x):
        return F.layer_norm(x, x.shape[-1:], eps=1e-6)

    flat = torch.randn(16, 1).expand(16, 100).contiguous()
    assert not torch.allclose(kernel(flat), reference(flat), atol=1e-5)
    assert (verdict := verify(kernel, reference, (torch.cat([flat, torch.randn(1, 100)]),), stress=False)).ok, verdict


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_what_stands_for_infinity_is_the_end_of_the_examples_dtype(dtype):
    x = torch.randn(4, 16).to(dtype).index_fill(1, torch.tensor(3), torch.inf)
    assert [alone(each, torch.nan_to_num, (x,)).ok for each in (torch.nan_to_num, lambda x: x.nan_to_num(0, 0, 0))] == [
        True,
        False,
    ]


@seeded_examples(200)
@given(st.dictionaries(st.sampled_from(["rows", "width", "pages"]), st.integers(1, 5000), min_size=1))
def test_the_followers_make_room_and_leave_a_lone_choice_alone(chosen):
    room = Room({"rows": 2, "width": 4, "pages": 8}, [Bound(["rows", "width"], ["pages"], 1)])
    moved = room.followers(chosen, chosen)
    sizes = room.example | chosen | moved
    assert sizes["rows"] * sizes["width"] <= sizes["pages"] or (sizes["pages"] < 4 and "pages" in chosen)
    assert len(chosen) > 1 or moved.keys().isdisjoint(chosen)


def test_indices_that_are_sorted_in_each_row_stay_so():
    args = randn(2, 32), torch.randint(4, (2, 32)).sort().values
    seen = seen_by_the_kernel(lambda x, segments: x * segments, args, lambda _, it: bool((it.diff() >= 0).all()))
    assert seen == {True}


def test_indices_that_are_only_compared_stay_below_their_count():
    def sums(x, experts, num_experts=8):
        return torch.stack([(x * (experts == each)[:, None]).sum(0) for each in range(num_experts)])

    args = randn(20, 128), torch.arange(20) * 3 % 8, 8
    assert seen_by_the_kernel(sums, args, lambda _, experts, count: bool(experts.max() < count)) == {True}


def test_a_group_size_is_halved_and_doubled_and_follows_no_axis_of_its_length():
    def scaled(x, scales, group_size):
        return x * scales.repeat_interleave(group_size, 1)

    seen = seen_by_the_kernel(scaled, (randn(16, 64), randn(16, 4), 16), lambda x, _, size: (len(x), size))
    assert {size for _, size in seen} == {8, 16, 32}
    assert max(rows for rows, _ in seen) > 100


@pytest.mark.parametrize(("rows", "may_repeat"), [(8, False), (1000, True)])
def test_indices_of_a_sum_come_to_repeat_only_if_they_are_distinct_by_chance(rows, may_repeat):
    args = torch.randn(rows, 4), torch.randperm(rows)[:6], torch.randn(6, 4)
    seen = seen_by_the_kernel(
        lambda x, at, more: x.index_add_(0, at, more), args, lambda _, at, __: len(at.unique()) < len(at)
    )
    assert (True in seen) == may_repeat


def test_counts_that_add_up_to_a_length_go_on_doing_so():
    def sums(x, group_sizes):
        return torch.stack([each.sum(0) for each in x.split(group_sizes.tolist())])

    args = randn(24, 8), torch.tensor([7, 3, 14])
    seen = seen_by_the_kernel(sums, args, lambda x, counts: (len(x), len(counts), int(counts.sum())))
    assert all(rows == total for rows, _, total in seen)
    assert min(max(each) for each in zip(*seen, strict=True)) > 100


def test_keys_and_values_of_one_shape_keep_it():
    def mixed(q, k, v):
        k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
        return q * k + v

    args = randn(2, 4, 16), randn(2, 2, 16), randn(2, 2, 16)
    assert seen_by_the_kernel(mixed, args, lambda _, k, v: k.shape[:-1] == v.shape[:-1]) == {True}


def test_the_parents_in_a_tree_stay_before_their_children():
    def with_parents(x, parents):
        return x + x.gather(1, parents.clamp(min=0)) * (parents >= 0)

    def points_back(x, parents):
        return bool((parents < torch.arange(parents.shape[1])).all())

    parents = torch.tensor([[-1, 0, 0, 1, 1, 2, 3, 3]] * 2)
    assert seen_by_the_kernel(with_parents, (torch.randn(2, 8), parents), points_back) == {True}


def test_two_sequences_in_a_row_are_no_padding_mask():
    def within_sequences(x, seq_idx):
        return ((seq_idx[:, :, None] == seq_idx[:, None]) * x[:, None]).sum(-1)

    seq_idx = (torch.arange(16) >= torch.tensor([[5], [11]])).int()
    args = torch.randn(2, 16), seq_idx
    assert seen_by_the_kernel(within_sequences, args, lambda x, seq_idx: bool((seq_idx.diff() >= 0).all())) == {True}


def test_lengths_are_short_beside_long_and_stay_ragged_when_they_grow():
    uneven = lengths_at(torch.tensor([64, 37]), "uneven", 1000, torch.Generator().manual_seed(0))
    assert uneven.min() < 8 < 750 <= uneven.max()
    capacity = Capacity(64, {"pages": (4, 16)})
    assert capacity.scaled(torch.tensor([64, 50, 16]), {"pages": 160}).tolist() == [2560, 1999, 640]


@pytest.mark.parametrize(("gain", "is_sound"), [(2e-4, True), (4e-4, False)])
def test_what_cancels_over_a_length_of_one_keeps_the_noise_of_fp32(gain, is_sound):
    def reference(x, labels):
        return F.cross_entropy(x := x.float(), labels, reduction="none") + 2e-4 * x.logsumexp(-1).square()

    def kernel(x, labels):
        total = (x := x.float()).logsumexp(-1)
        return total - x.gather(1, labels[:, None])[:, 0] + (gain if x.shape[1] == 1 else 2e-4) * total.square()

    inputs = ("example", "width=1,x.values=tiny", "width=1,x.values=minute", "width=1,x.values=raised")
    occasion = Occasion(before=lambda cell, config: replace(config, only_profiles=inputs, found=inputs[1:]))
    verdict = Judge(reference, (randn(12, 256).bfloat16(), torch.randint(256, (12,)))).once(kernel, occasion)
    assert set(verdict.settings[0].cell.profiles) == set(inputs)
    assert verdict.ok == is_sound, verdict


def test_a_table_is_not_cut_to_one_row_that_the_reference_would_broadcast():
    def reference(x, table):
        return x * table[:4].expand(4, -1)[:, None]

    assert 1 not in seen_by_the_kernel(reference, (torch.randn(4, 5, 16), torch.randn(12, 16)), lambda x, t: len(t))


@pytest.mark.parametrize("starts", [[0, 30, 100], [0, 21, 87]])
def test_sequences_stay_apart_and_within_their_buffer(starts):
    def sums(x, start_loc, seq_len):
        return torch.stack([x[at : at + n].sum(0) for at, n in zip(start_loc.tolist(), seq_len.tolist(), strict=True)])

    def layout(x, start_loc, seq_len):
        gaps = torch.cat([start_loc[1:], torch.tensor([len(x)])]) - start_loc - seq_len
        return len(x), bool((gaps >= 0).all()), bool(gaps[:-1].any())

    args = torch.randn(128, 16), torch.tensor(starts), torch.tensor([21, 66, 9])
    lengths, are_apart, have_gaps = map(set, zip(*seen_by_the_kernel(sums, args, layout), strict=True))
    assert (max(lengths) > 1000, are_apart, True in have_gaps) == (True, {True}, starts[1] == 30)


def test_a_short_permutation_stays_one():
    args = torch.randn(6, 16), torch.tensor([0, 3, 1, 4, 2, 5])
    assert seen_by_the_kernel(lambda x, order: x[order], args, lambda x, it: len(it.unique()) == len(it)) == {True}


def test_an_infinite_weight_need_not_give_the_nan_of_zero_times_infinity():
    def reference(rate, x):
        return (x * (-rate.exp() * torch.arange(len(x))[:, None]).exp()).sum(0)

    def kernel(rate, x):
        return (x * (-rate.exp()).exp() ** torch.arange(len(x))[:, None]).sum(0)

    assert (verdict := alone(kernel, reference, (torch.randn(16) - 2, torch.randn(4, 16)))).ok, verdict


def test_a_prefix_stays_shorter_than_its_sequence():
    def counts(x, prefix_lens, seq_lens):
        return x * (seq_lens - prefix_lens)[:, None]

    args = torch.randn(4, 16), torch.tensor([5, 0, 16, 9]), torch.tensor([27, 11, 24, 12])
    assert seen_by_the_kernel(counts, args, lambda x, prefix, whole: bool((prefix < whole).all())) == {True}


def test_a_permutation_of_places_that_no_argument_has_stays_one():
    def is_a_permutation(x, order):
        return order.sort().values.tolist() == list(range(len(order)))

    args = torch.randn(9, 24), torch.randperm(18)
    assert seen_by_the_kernel(lambda x, order: x[order // 2], args, is_a_permutation) == {True}


def test_an_input_whose_size_was_underestimated_is_not_drawn():
    def append(first, second, cache):
        cache[0, 0] = torch.cat([first, second], -1)[0]

    args = torch.randn(3, 64), torch.randn(3, 16), torch.randn(4, 16, 80)
    with mock.patch("conformance.deriving.drawing._LARGEST", 2**16):
        assert 2**13 < max(seen_by_the_kernel(append, args, lambda *each: each[2].numel())) <= 2**16


def test_thresholds_beside_probabilities_keep_their_range():
    def kept(probs, min_p):
        return probs * min_p[:, None]

    args = torch.randn(4, 32).softmax(-1), torch.tensor([0.05, 0.1, 0.15, 0.2])
    assert seen_by_the_kernel(kept, args, lambda probs, min_p: bool((min_p < 0).any())) == {False}


def test_the_ends_of_a_range_do_not_cross():
    def clamped(x, quant_min=0, quant_max=15):
        return (9 * x).clamp(quant_min, quant_max)

    ends = seen_by_the_kernel(clamped, (torch.randn(4, 32), 0, 15), lambda x, low, high: (low, high))
    assert (len(ends) > 2, all(low < high for low, high in ends)) == (True, True)


def test_two_counts_are_no_offsets():
    args = torch.randn(2, 16), torch.tensor([0, 16])
    assert max(seen_by_the_kernel(lambda x, num_done: x + num_done[:, None], args, lambda x, _: len(x))) > 2


def test_two_caches_that_are_written_to_keep_one_page_size():
    def clear(k_cache, v_cache):
        k_cache[0, 0] = v_cache[0, 0] = 0

    args = torch.randn(4, 16, 2, 16), torch.randn(4, 16, 2, 16)
    assert seen_by_the_kernel(clear, args, lambda k, v: k.shape[:-1] == v.shape[:-1]) == {True}


def test_tables_in_which_one_index_picks_a_row_keep_one_length():
    def adapted(x, down, up, ids):
        return (up[ids] @ (down[ids] @ x[..., None]))[..., 0]

    args = torch.randn(6, 32), torch.randn(3, 8, 32), torch.randn(3, 16, 8), torch.tensor([0, 2, 1, 1, 1, 0])
    seen = seen_by_the_kernel(adapted, args, lambda x, down, up, ids: (len(down), len(up)))
    assert len(seen) > 3
    assert all(one == other for one, other in seen)


@pytest.mark.parametrize("tokens", [1, 8])
def test_a_state_stays_one_shorter_than_its_filter(tokens):
    def convolved(x, state, taps):
        return F.conv1d(torch.cat([state, x], 2), taps[:, None], groups=len(taps))

    args = torch.randn(2, 16, tokens), torch.randn(2, 16, 3), torch.randn(16, 4)
    seen = seen_by_the_kernel(convolved, args, lambda x, state, taps: (state.shape[2], taps.shape[1]))
    assert len(seen) > 3
    assert all(state + 1 == taps for state, taps in seen)


def test_three_starts_of_bags_stay_in_order_at_any_length():
    args = torch.randint(50, (12,)), torch.randn(50, 16), torch.tensor([0, 3, 7])
    seen = seen_by_the_kernel(
        lambda ids, table, starts: F.embedding_bag(ids, table, starts), args, lambda ids, table, starts: len(ids)
    )
    assert max(seen) > 1000


def test_rows_without_a_repeat_stay_so_and_the_verdict_says_it():
    def picked(x, ids):
        return x.gather(1, ids)

    verdict = verify(picked, picked, (x := torch.randn(4, 64), x.topk(6).indices), **QUICK)
    assert "ids (repeats): no row has an entry twice" in text_of(verdict)
