"""The search: faults that need an input which no named profile has, each beside a sound twin."""

import itertools
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from conformance import verify
from conformance.checking.search.pairs import Pairs
from conformance.spec.space import Factor, Level

from .plain_kernels import randn
from .support import in_turn

pytestmark = pytest.mark.usefixtures("seeded")
FAULTS = {}


def fault(needs):
    """The function takes whether to be faulty, and returns a kernel, its reference and their arguments."""
    return lambda make: FAULTS.setdefault(make.__name__, (make, needs))[0]


def row_sums(x):
    return x.sum(-1)


def attention(q, k, v, scale=None):
    k, v = (each.repeat_interleave(q.shape[0] // each.shape[0], 0) for each in (k, v))
    return (q @ k.mT * (scale or q.shape[-1] ** -0.5)).softmax(-1) @ v


def paged_sums(cache, table, lengths):
    pages = (table[i, : -(-n // cache.shape[1])] for i, n in enumerate(lengths.tolist()))
    return torch.stack([cache[each].flatten(0, 1)[:n].sum(0) for each, n in zip(pages, lengths.tolist(), strict=True)])


@fault(["rows is", "width is"])
def few_rows_and_a_long_sum(bad):
    def kernel(x):
        return row_sums(x[:, :1024] if bad and len(x) < 4 else x)

    return kernel, row_sums, (torch.randn(16, 64),)


@fault(["width is 2,0"])
def a_long_multiple_of_what_it_demands(bad):
    def kernel(x):
        assert x.shape[-1] % 16 == 0
        return row_sums(x[:, :2000] if bad else x)

    return kernel, row_sums, (torch.randn(16, 64),)


@fault(["x "])
def data_after_its_weight(bad):
    def kernel(w, x):
        return (w * x.float() / (x.clamp(-9, 9) if bad else x).float().square().sum(-1, True).add(1).sqrt()).half()

    return kernel, lambda w, x: w * x / x.square().sum(-1, True).add(1).sqrt(), (randn(64).half(), randn(16, 64).half())


@fault(["state"])
def a_state_of_zeros(bad):
    def reference(x, state):
        return x.cumsum(0) + state

    return (lambda x, state: x.cumsum(0)) if bad else reference, reference, (torch.randn(16, 64), torch.zeros(64))


@fault(["keep is set"])
def a_mask_that_is_all_true(bad):
    def reference(x, keep):
        return x * keep

    return (lambda x, keep: x + 0) if bad else reference, reference, (torch.randn(16, 64), torch.ones(16, 1).bool())


@fault(["running_var"])
def fresh_statistics(bad):
    class Norm(nn.InstanceNorm1d):
        def forward(self, x):
            return (x - self.running_mean[:, None]) * (1 + self.eps) ** -0.5 if bad else super().forward(x)

    kernel, reference = (kind(8, track_running_stats=True).eval() for kind in (Norm, nn.InstanceNorm1d))
    return kernel, reference, (torch.randn(4, 8, 16),)


@fault(["empty segments"])
def an_empty_segment(bad):
    def reference(x, offsets):
        return torch.stack([part.sum(0) for part in x.split(offsets.diff().tolist())])

    def kernel(x, offsets):
        return reference(x, offsets) + bad * (offsets.diff() == 0)[:, None]

    return kernel, reference, (torch.randn(32, 8), torch.tensor([0, 7, 20, 32]))


@fault(["does not read are NaN"])
def stale_values_times_zero(bad):
    def kernel(cache, table, lengths):
        assert lengths.max() <= table.shape[1] * cache.shape[1]
        values = cache[table].flatten(1, 2)
        used = (torch.arange(values.shape[1]) < lengths[:, None])[..., None]
        return (values * used if bad else values.where(used, 0)).sum(1)

    return kernel, paged_sums, (torch.randn(12, 16, 8), torch.randperm(12)[:8].view(2, 4), torch.tensor([40, 23]))


@fault(["torch.empty returns NaN"])
def memory_that_is_never_cleared(bad):
    def kernel(x):
        scratch = torch.empty(64) if bad else torch.zeros(64)
        # An allocator may hand back the NaN of an earlier call, so only the fill that was asked for counts.
        return x + (torch.nan if scratch.isnan().all() and torch.are_deterministic_algorithms_enabled() else 0)

    return kernel, torch.clone, (torch.randn(16, 64),)


@fault(["memory after each tensor"])
def a_store_past_the_end(bad):
    def kernel(x):
        whole = x.new_empty(0).set_(x.untyped_storage())
        if bad and x.is_contiguous() and not x.storage_offset():
            whole[x.numel() : x.numel() + 1] = 0
        return x.neg_()

    return kernel, lambda x: x.neg_(), (torch.randn(16, 64),)


@fault(["b needs a gradient"])
def a_gradient_that_nobody_asked_for(bad):
    return lambda a, b: a * b * (b.detach() if bad else b), lambda a, b: a * b * b, (randn(16, 64), torch.randn(16, 64))


@fault(["no_grad", "width is"])
def the_path_for_inference(bad):
    return lambda x: row_sums(x[:, :512] if bad and not torch.is_grad_enabled() else x), row_sums, (randn(16, 64),)


@fault(["b is a slice", "rows is 1"])
def one_layout_of_one_tensor_at_one_size(bad):
    def kernel(a, b):
        return a + b * (1 + (bad and len(a) == 1 and b.stride() == (2 * b.shape[1], 1) and a.is_contiguous()))

    return kernel, lambda a, b: a + b, (torch.randn(16, 64), torch.randn(16, 64))


@fault(["exact is False"])
def a_boolean_left_at_its_default(bad):
    def reference(x, exact=True):
        return x.tanh() if exact else x.clamp(-1, 1)

    return lambda x, exact=True: reference(x, exact or bad), reference, (torch.randn(16, 64),)


@fault(["kind is 'relu'"])
def another_word(bad):
    def reference(x, kind):
        return {"tanh": torch.tanh, "relu": torch.relu}[kind](x)

    return lambda x, kind: reference(x, "tanh" if bad else kind), reference, (torch.randn(16, 64), "tanh")


@fault(["scale is 0.3"])
def a_number_for_none(bad):
    def kernel(q, k, v, scale=None):
        return attention(q, k, v, None if bad else scale)

    return kernel, attention, tuple(torch.randn(3, 2, 12, 8))


@fault(["bias is None"])
def none_for_a_tensor(bad):
    def reference(x, bias=None):
        return x + (0 if bias is None else bias)

    return lambda x, bias=None: reference(x, bias) + (bad and bias is None), reference, tuple(torch.randn(2, 16, 64))


@fault(["v.shape[2] alone"])
def values_wider_than_keys(bad):
    return lambda q, k, v: attention(q, k, v, bad * v.shape[-1] ** -0.5), attention, tuple(torch.randn(3, 2, 12, 8))


@fault(["k_dim0 is"])
def more_than_one_group(bad):
    def kernel(q, k, v):
        return attention(q, *(each.repeat(len(q) // len(each), 1, 1) if bad else each for each in (k, v)))

    return kernel, attention, (torch.randn(24, 12, 16), *torch.randn(2, 1, 20, 16))


@fault(["width is"])
def a_packed_width_with_its_scales(bad):
    def reference(x, packed, scales):
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
        return x @ (codes * scales.repeat_interleave(32, -1)).T

    def kernel(x, packed, scales):
        return reference(x, packed, scales) * (1 + (bad and x.shape[-1] % 128 > 0))

    packed = torch.randint(256, (24, 64), dtype=torch.uint8)
    return kernel, reference, (torch.randn(10, 128), packed, torch.rand(24, 4))


@fault(["alone is 0."])
def fewer_queries_than_keys(bad):
    def reference(q, k, v, offset=None):
        seen = torch.ones(len(q), len(k)).tril(len(k) - len(q) if offset is None else offset).bool()
        return (q @ k.T / 4).masked_fill(~seen, -torch.inf).softmax(-1) @ v

    return lambda q, k, v: reference(q, k, v, 0 if bad else None), reference, tuple(torch.randn(3, 24, 8))


@fault(["to be ignored"])
def an_index_that_means_none(bad):
    def reference(table, ids):
        return table[ids] * (ids >= 0)[:, None]

    return (lambda table, ids: table[ids]) if bad else reference, reference, (torch.randn(50, 8), torch.arange(16))


@fault(["gains_dim1 is"])
def heads_and_their_width_in_one_axis(bad):
    def reference(x, gains):
        return (x.unflatten(-1, gains.shape) * gains).flatten(-2)

    def kernel(x, gains):
        return reference(x, gains) + (bad and gains.shape[-1] % 8 > 0)

    return kernel, reference, (torch.randn(10, 96), torch.randn(6, 16))


@fault(["width is 256"])
def lengths_that_only_the_kernel_ties(bad):
    def kernel(a, b):
        assert a.shape[-1] == b.shape[-1]
        assert a.shape[-1] in (64, 128, 256)
        return reference(a, b) + (bad and a.shape[-1] == 256)

    def reference(a, b):
        return a.sum(-1) * b.sum(-1)

    return kernel, reference, (lambda width=64, b_dim1=64: (torch.randn(16, width), torch.randn(16, b_dim1)))


@fault(["num_experts is"])
def integers_alone(bad):
    def reference(ids, num_experts):
        return torch.bincount(ids.flatten(), minlength=num_experts)

    def kernel(ids, num_experts):
        return reference(ids % 256 if bad else ids, num_experts)

    return kernel, reference, (torch.arange(32).view(16, 2) % 8, 8)


@fault(["-inf"])
def a_log_sum_exp_of_nothing(bad):
    def reference(a, a_lse, b, b_lse):
        weights = torch.stack([a_lse, b_lse]).softmax(0)[..., None]
        return weights[0] * a + weights[1] * b

    def kernel(a, a_lse, b, b_lse):
        return reference(a, a_lse + 0 * a_lse if bad else a_lse, b, b_lse)

    return kernel, reference, (torch.randn(16, 64), torch.randn(16), torch.randn(16, 64), torch.randn(16))


@fault(["window is ("])
def one_side_of_a_window(bad):
    def reference(x, window=(2, 2)):
        return F.pad(x, window).unfold(-1, sum(window) + 1, 1).sum(-1)

    def kernel(x, window=(2, 2)):
        return reference(x, window[::-1] if bad else window)

    return kernel, reference, (torch.randn(16, 64),)


@fault(["by_column is True"])
def an_option_that_only_changes_the_layout(bad):
    def reference(x, by_column=False):
        return x.sin().T.contiguous().T if by_column else x.sin()

    def kernel(x, by_column=False):
        return x.sin().T.contiguous().view(x.shape) if bad and by_column else reference(x, by_column)

    return kernel, reference, (torch.randn(16, 64),)


@fault(["labels has many entries that are to be ignored"])
def labels_that_only_the_kernel_says_it_ignores(bad):
    def kernel(x, labels, ignore_index=-100):
        total = F.cross_entropy(x, labels, ignore_index=ignore_index, reduction="sum")
        return total / (len(labels) if bad else (labels != ignore_index).sum())

    return kernel, lambda x, labels: F.cross_entropy(x, labels), (torch.randn(16, 50), torch.randint(50, (16,)))


@fault(["bias is None"])
def its_one_optional_tensor_left_out(bad):
    def reference(x, bias=None):
        return x.sin() if bias is None else x.sin() + bias

    def kernel(x, bias=None):
        return x.sin() + bias.float() if bad else reference(x, bias)

    return kernel, reference, (torch.randn(16, 64), torch.randn(64))


@fault(["v.shape[2] alone is 0.5"])
def values_narrower_than_keys(bad):
    def kernel(q, k, v):
        assert v.shape[-1] <= q.shape[-1]
        return attention(q, k, v, v.shape[-1] ** -0.5 if bad else None)

    return kernel, lambda q, k, v: attention(q, k, v), torch.randn(3, 2, 12, 16).unbind()


@fault(["cos.shape[1] and sin.shape[1] alone"])
def tables_for_a_part_of_the_width(bad):
    def reference(x, cos, sin, rest=1):
        part = x[..., : cos.shape[-1]]
        return torch.cat([part * cos + part.flip(-1) * sin, rest * x[..., cos.shape[-1] :]], -1)

    def kernel(x, cos, sin):
        return reference(x, cos, sin, rest=1 - bad)

    return kernel, reference, (torch.randn(2, 12, 16), *torch.randn(2, 12, 16).unbind())


@fault(["x has a magnitude of 100,000"])
def uniform_data_after_its_weight(bad):
    def kernel(w, x):
        return (x.clamp(-65504, 65504) if bad else x) @ w.T

    return kernel, lambda w, x: x @ w.T, (2 * torch.rand(24, 32) - 1, 2 * torch.rand(8, 32) - 1)


def with_backward(forward, backward):
    """`backward` takes the context, the upstream gradient and the right gradients."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            ctx.args = args
            return forward(*args)

        @staticmethod
        def backward(ctx, upstream):
            args = [each.detach().requires_grad_() if torch.is_tensor(each) else each for each in ctx.args]
            with torch.enable_grad():
                forward(*args).backward(upstream)
            return backward(ctx, upstream, [getattr(each, "grad", None) for each in args])

    return Function.apply


@fault(["only c needs"])
def one_argument_that_learns(bad):
    def reference(a, b, c):
        return a * b * c

    def backward(ctx, upstream, right):
        return *right[:2], right[2] * (any(ctx.needs_input_grad[:2]) or not bad)

    return with_backward(reference, backward), reference, tuple(randn(4, 8) for _ in range(3))


@fault(["backward runs twice", "is_gated is True"])
def a_second_backward_with_an_option(bad):
    def reference(x, is_gated):
        return F.silu(x) if is_gated else 2 * x

    def backward(ctx, upstream, right):
        ctx.passes = getattr(ctx, "passes", 0) + 1
        return right[0] * (ctx.passes if bad and ctx.args[1] else 1), None

    return with_backward(reference, backward), reference, (randn(4, 8), False)


@fault(["upstream gradient is mostly zero"])
def rows_whose_upstream_maximum_is_zero(bad):
    def backward(ctx, upstream, right):
        return (right[0] * ((upstream if bad else upstream.abs()).amax(-1, keepdim=True) != 0),)

    return with_backward(torch.sin, backward), torch.sin, (randn(16, 64),)


@fault(["rows is 1", "dim1 is 1", "no_grad"])
def one_token_in_inference(bad):
    def kernel(x):
        return x.sin() * (2 if bad and x.shape[:2] == (1, 1) and not torch.is_grad_enabled() else 1)

    return kernel, torch.sin, (randn(2, 8, 16),)


@fault(["memory after each tensor"])
def one_element_too_many_in_place(bad):
    def kernel(x):
        assert x.is_contiguous()
        room = x.untyped_storage().nbytes() // 4 - x.storage_offset()
        x.as_strided([min(x.numel() + bad, room)], [1]).mul_(2)
        return x

    return kernel, lambda x: x.mul_(2), (torch.randn(16, 64),)


@fault(["rows is 1", "x is "])
def the_stride_of_a_single_row(bad):
    def kernel(x):
        x = x.contiguous()
        return x.sum(-1) / (x.stride(0) if bad and len(x) == 1 else x.shape[-1])

    return kernel, lambda x: x.mean(-1), (torch.randn(16, 64),)


@fault(["is_rounded_up is True", "width is"])
def a_switch_that_matters_at_ragged_sizes(bad):
    def reference(x, is_rounded_up=False):
        return F.max_pool1d(x, 2, ceil_mode=is_rounded_up)

    def kernel(x, is_rounded_up=False):
        return reference(F.pad(x, (0, x.shape[-1] % 2)) if bad and is_rounded_up else x, is_rounded_up)

    return kernel, reference, (torch.randn(4, 16),)


@fault(["is_causal is False"])
def a_switch_that_changes_no_true_result(bad):
    def reference(x, is_causal=True):
        last_query = x.shape[-1] - 1
        return (x[:, : last_query + 1] if is_causal else x).softmax(-1)

    def kernel(x, is_causal=True):
        return F.pad(x, (0, 3), value=0 if bad and not is_causal else -torch.inf).softmax(-1)[:, :-3]

    return kernel, reference, (torch.randn(4, 16),)


@fault(["over is 'tokens'", "keep is set"])
def a_word_that_matters_with_another_mask(bad):
    def reference(x, keep, over="rows"):
        counts = keep.sum(-1, keepdim=True) if over == "rows" else keep.float().mean() * x.shape[-1]
        return x * keep / (counts.clamp(min=1) if over in ("rows", "tokens") else x.shape[-1])

    def kernel(x, keep, over="rows"):
        return reference(x, keep, "rows" if bad and over == "tokens" else over)

    return kernel, reference, (torch.randn(4, 16), torch.ones(4, 16, dtype=torch.bool))


@fault(["labels has many entries that are to be ignored", "rows is"])
def a_whole_chunk_of_ignored_labels(bad):
    def reference(x, labels, ignore_index=-100):
        return F.cross_entropy(x, labels, ignore_index=ignore_index, reduction="none")

    def kernel(x, labels, ignore_index=-100):
        is_live = torch.cat([(each != ignore_index).any().expand(len(each)) for each in labels.split(64)])
        return reference(x, labels, ignore_index) * (is_live.cumprod(0) if bad else 1)

    return kernel, reference, (torch.randn(16, 8), torch.randint(8, (16,)))


@fault(["slots has"])
def a_padded_slot_that_python_skips(bad):
    def reference(pool, slots):
        return torch.stack([pool[each] if each >= 0 else 0 * pool[0] for each in slots.tolist()])

    def kernel(pool, slots):
        return pool[slots] if bad else torch.where(slots[:, None] >= 0, pool[slots], 0)

    return kernel, reference, (torch.randn(12, 8), torch.tensor([5, 2, 7, 1]))


@fault(["labels has only entries that are to be ignored"])
def a_mean_over_no_labels(bad):
    def reference(x, labels, ignore_index=-100, least=1):
        losses = F.cross_entropy(x, labels, ignore_index=ignore_index, reduction="none")
        return losses / (labels != ignore_index).sum().clamp(min=least)

    def kernel(x, labels, ignore_index=-100):
        return reference(x, labels, ignore_index, least=0 if bad else 1)

    return kernel, reference, (torch.randn(16, 8), torch.randint(8, (16,)))


@fault(["weight_dim0 is", "the last block of width is cut"])
def a_ragged_block_of_scales(bad):
    def reference(x, weight, scales):
        return x @ (weight * scales.repeat_interleave(16, 0).repeat_interleave(16, 1)[: len(weight), : x.shape[1]]).T

    def kernel(x, weight, scales):
        rows, columns = (torch.arange(length) // 16 for length in weight.shape)
        stride = x.shape[1] // 16 if bad else scales.shape[1]
        return x @ (weight * scales.flatten()[rows[:, None] * stride + columns]).T

    return kernel, reference, (torch.randn(5, 48), torch.randn(16, 48), torch.randn(1, 3))


@fault(["power is 1.0"])
def a_case_that_the_reference_has_for_a_number(bad):
    def reference(x, power=2.5):
        return x.abs() if power == 1 else x.abs() ** power

    def kernel(x, power=2.5):
        return x.clone() if bad and power == 1 else reference(x, power)

    return kernel, reference, (torch.randn(4, 16),)


@fault(["q.shape[1] alone is"])
def queries_that_may_only_be_fewer(bad):
    def reference(q, k):
        return q * k[:, torch.arange(k.shape[1])[k.shape[1] - q.shape[1] :]]

    def kernel(q, k):
        return q * k[:, : q.shape[1]] if bad else reference(q, k)

    return kernel, reference, (torch.randn(2, 12, 8), torch.randn(2, 12, 8))


@fault(["ids has many entries that are to be ignored", "does not read are NaN"])
def padding_that_is_clamped_to_a_row(bad):
    def reference(table, ids):
        return torch.stack([table[each[each >= 0]].sum(0) for each in ids])

    def kernel(table, ids):
        rows, is_used = table[ids.clamp(min=0)], (ids >= 0)[..., None]
        return (rows * is_used if bad else rows.where(is_used, 0)).sum(1)

    return kernel, reference, (torch.randn(12, 8), torch.randint(12, (5, 40)))


@fault(["codes has only its highest codes"])
def an_accumulator_that_saturates(bad):
    def reference(x, codes):
        return x * codes.int().sum(-1, keepdim=True)

    def kernel(x, codes):
        sums = [each.int().sum(-1, keepdim=True) for each in codes.split(512, -1)]
        return x * sum(each.clamp(max=2**15 - 1) if bad else each for each in sums)

    return kernel, reference, (torch.randn(6, 8), torch.randint(-128, 128, (6, 512), dtype=torch.int8))


@fault(["dtype is torch.int64"])
def indices_of_another_width(bad):
    def reference(x, dtype=torch.int32):
        return x.argmax(-1).to(dtype)

    def kernel(x, dtype=torch.int32):
        return reference(x, dtype) << 32 * (bad and dtype == torch.int64)

    return kernel, reference, (torch.randn(4, 16),)


@fault(["block_rows is"])
def other_blocks_of_scales(bad):
    def reference(codes, scales, block_rows=16):
        return codes * scales.repeat_interleave(block_rows, 0)

    def kernel(codes, scales, block_rows=16):
        return codes * scales[torch.arange(len(codes)) // (16 if bad else block_rows) % len(scales)]

    return kernel, reference, (torch.randn(64, 6), torch.randn(4, 6))


@fault(["does not read are NaN"])
def garbage_behind_an_infinite_mask(bad):
    def reference(parts, weights):
        return torch.where(weights[..., None].isinf(), 0, parts * weights[..., None].exp()).sum(0)

    def kernel(parts, weights):
        return (parts * weights[..., None].exp()).sum(0) if bad else reference(parts, weights)

    weights = torch.randn(3, 6).index_put((torch.tensor(2), torch.tensor([4, 5])), torch.tensor(-torch.inf))
    return kernel, reference, (torch.randn(3, 6, 16), weights)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_and_shrunk_to_what_it_needs(name):
    make, needs = FAULTS[name]
    verdict = verify(*make(True))
    assert verdict.failures, verdict
    when = verdict.failures[0].when
    assert len(when) == len(needs), verdict
    assert all(any(words in each for each in when) for words in needs), verdict
    assert "\n  when " in str(verdict)


@pytest.mark.parametrize("name", in_turn(FAULTS, 3))
def test_its_twin_passes(name):
    assert (verdict := verify(*FAULTS[name][0](False))).ok, verdict


@pytest.mark.parametrize(
    "make", [few_rows_and_a_long_sum, stale_values_times_zero, one_layout_of_one_tensor_at_one_size, another_word]
)
def test_a_failure_gives_the_arguments_that_show_it(make):
    kernel, reference, args = make(True)
    failure = verify(kernel, reference, args).failures[0]
    got, expected = (each(*failure.args, **failure.kwargs) for each in (kernel, reference))
    assert not torch.allclose(got, expected, atol=0.01)
    assert torch.allclose(make(False)[0](*failure.args, **failure.kwargs), expected, atol=0.01)


def test_a_failure_gives_the_state_of_a_module():
    kernel, reference, args = fresh_statistics(True)
    failure = verify(kernel, reference, args).failures[0]
    assert torch.equal(kernel.running_var, torch.ones(8))
    for each in (kernel, reference):
        each.load_state_dict(failure.state, strict=False)
    assert not torch.allclose(kernel(*failure.args), reference(*failure.args), atol=0.01)


def test_a_pickled_failure_says_that_its_input_is_gone():
    failure = pickle.loads(pickle.dumps(verify(*another_word(True)))).failures[0]
    assert failure.when == ("kind is 'relu'",)
    with pytest.raises(ValueError, match="pickled"):
        _ = failure.args


def test_severity_follows_from_the_shrunk_input():
    severities = [verify(*make(True)).severity for make in (another_word, few_rows_and_a_long_sum)]
    assert severities == ["everyday", "at_scale"]


def test_a_pass_says_what_was_never_tried():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, by):
            ctx.by = by
            return x * by

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.by, None

    verdict = verify(lambda x, by: Scale.apply(x, by), lambda x, by: x * by, (randn(16, 64), torch.randn(64)))
    assert verdict.ok
    assert "the kernel gives none" in {each.name: each.reason for each in verdict.untried}["by.grad"]
    verdict = verify(nn.Linear(64, 8), nn.Linear(64, 8), (torch.randn(16, 64),), effort=0.1)
    assert "untried   input.shape[1]: 64 is fixed by the module's weights" in str(verdict)


def test_labels_that_only_the_reference_ignores_are_untried():
    def kernel(x, labels):
        return -x.log_softmax(-1).gather(1, labels[:, None]).mean()

    args = torch.randn(16, 50), torch.randint(50, (16,))
    verdict = verify(kernel, lambda x, labels: F.cross_entropy(x, labels), args, effort=0.2)
    assert verdict.ok, verdict
    assert "it never held -100" in {each.name: each.reason for each in verdict.untried}["labels"]


def test_rows_of_unit_length_stay_so():
    def reference(x, keys):
        return F.normalize(keys, dim=-1) * x

    args = torch.randn(16, 64), F.normalize(torch.randn(16, 64), dim=-1)
    assert (verdict := verify(torch.mul, reference, args, skip=["backward"])).ok, verdict
    assert "norm of 1" in {each.name: each.reason for each in verdict.untried}["keys"]


def test_a_side_of_zero_does_not_become_negative():
    def reference(x, sides=(0, 2)):
        return F.pad(x, sides)

    def kernel(x, sides=(0, 2)):
        seen.add(sides[0])
        return reference(x, sides)

    seen = set()
    verify(kernel, reference, (torch.randn(16, 64),), effort=0.3)
    assert seen == {0, 1}


def test_defaults_that_differ_are_named():
    verdict = verify(lambda x, by=2.0: x * by, lambda x, by=3.0: x * by, (torch.randn(4, 8),), stress=False)
    assert "by is 2.0 and not 3.0" in str(verdict)


def test_choices_are_all_run_and_one_holds_still():
    seen = set()

    def kernel(x, power):
        seen.add((len(x), power))
        return x**power

    choices = {"power": [2, 5, 6], "rows": [16]}
    verdict = verify(
        kernel, lambda x, power: x**power, (torch.rand(16, 64), 2), choices=choices, skip=["other_batches"]
    )
    assert seen == {(16, 2), (16, 5), (16, 6)}
    assert "choices holds it at 16" in str(verdict)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"choices": {"widht": [8]}}, "width"),
        ({"choices": {"width": 8}}, "needs a list"),
        ({"choices": {"width": [0]}}, "positive whole numbers"),
        ({"choices": [8]}, "must be a dict"),
        ({"effort": 0}, "above 0"),
        ({"effort": "much"}, "above 0"),
    ],
)
def test_bad_options_name_their_cause(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        verify(row_sums, row_sums, (torch.randn(16, 64),), **options)


def shapes_seen(**options):
    seen = []

    def kernel(x):
        seen.append((*x.shape, *x.stride()))
        return row_sums(x)

    assert verify(kernel, row_sums, (torch.randn(16, 64),), **options).ok
    return seen


def test_effort_scales_the_calls_and_the_longest_size():
    low, usual = shapes_seen(effort=0.01), shapes_seen()
    assert max(max(each[:2]) for each in low) <= 661 < 66000 < max(max(each[:2]) for each in usual)
    assert max(len(low), len(shapes_seen(skip=["search"]))) < len(usual) / 3


def test_the_seed_alone_decides_what_is_tried():
    assert shapes_seen(effort=0.1) == shapes_seen(effort=0.1) != shapes_seen(effort=0.1, seed=1)


def test_an_inference_path_may_refuse_a_searched_size():
    def kernel(x):
        assert torch.is_grad_enabled() or len(x) == 16
        return x.sin()

    assert (verdict := verify(kernel, torch.sin, (randn(16, 8),), effort=0.1)).ok, verdict


def test_a_compiled_kernel_is_not_compiled_for_every_input():
    graphs = []
    kernel = torch.compile(row_sums, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False)
    assert verify(kernel, row_sums, (torch.randn(16, 64),)).ok
    assert 20 < len(graphs) < 50


def test_a_size_for_which_the_kernel_has_no_memory_is_left_out():
    def kernel(x):
        return row_sums(x) + torch.zeros(2**56 if x.shape[-1] > 60000 else 1)

    verdict = verify(kernel, row_sums, (torch.randn(16, 64),), skip=["search"])
    assert verdict.ok
    assert "many_width: the kernel runs out of memory" in str(verdict)


def test_a_block_that_costs_the_kernel_far_more_than_the_reference_is_left_out():
    finished = set()

    def kernel(x, block_size=16):
        torch.ones(block_size, block_size, dtype=torch.bool)
        finished.add(block_size)
        return reference(x, block_size)

    def reference(x, block_size=16):
        return torch.cat([each.cumsum(0) for each in x.split(block_size)])

    assert verify(kernel, reference, (torch.randn(40, 4),), effort=0.5).ok
    assert 512 <= max(finished) < 8192


def test_a_loop_that_costs_the_kernel_far_more_is_stopped_though_it_makes_no_elements():
    finished = []

    def kernel(x, block_size=16):
        for _ in range(200_000 * (block_size == 512)):
            x.view(-1)
        finished.append(block_size)
        return 2 * x

    choices = {"block_size": [16, 256, 512]}
    verdict = verify(kernel, lambda x, block_size=16: 2 * x, (torch.randn(40, 4),), choices=choices, effort=0.01)
    assert (verdict.ok, max(finished)) == (True, 256)
    assert any("costs the kernel far more" in each.reason for each in verdict.untried)


SIZE_UNDER_AN_OPTION = """
import torch
from conformance import Op, Profile

def kernel(x):
    if x.numel() > 12_000_000:
        return x
    return 2 * x

OP = Op(
    inputs=lambda p: {"x": torch.randn(p.rows, *[p.length] * p.is_sequence)},
    reference=lambda p, x: 2 * x,
    call_function=lambda kernel, p, x: kernel(x),
    sizes={"rows": 512, "length": 2},
    options={"is_sequence": False},
    size_ranges={"length": (2, 66000, {"is_sequence": True, "rows": 2})},
    profiles=[Profile("typical"), Profile("sequence", is_sequence=True)],
)
"""


def test_a_size_that_counts_only_under_an_option_keeps_to_the_memory_budget(lab, project):
    path = project.write("doubling.py", SIZE_UNDER_AN_OPTION)
    assert lab.cell(str(path), f"{path}:kernel", searches=True).status == "pass"


def test_a_running_maximum_has_to_rise_on_a_named_profile():
    def kernel(x):
        blocks = x.float().split(4096, -1)
        return (sum(each.exp().sum(-1) for each in blocks).log() - blocks[0].amax(-1)).to(x.dtype)

    def reference(x):
        return (x.float().logsumexp(-1) - x.float().amax(-1)).to(x.dtype)

    verdict = verify(kernel, reference, (torch.randn(4, 64).bfloat16(),), skip=["search", "nan_and_inf"])
    (failure,) = (each for _, each in verdict.settings[0].cell.failures() if each.profile == "cancel_width")
    assert float(failure.got) > float(failure.due) + 0.5


def whole_blocks(x, block_size=64):
    assert block_size.bit_count() == 1
    return row_sums(x if x.shape[1] <= block_size else x[:, : x.shape[1] // block_size * block_size])


def test_a_block_that_is_as_long_as_the_width_does_not_follow_it():
    verdict = verify(whole_blocks, lambda x, block_size: row_sums(x), (torch.randn(4, 64),), {"block_size": 64})
    assert "odd_width" in {each.profile for each in verdict.failures}
    assert {each.kwargs["block_size"] for each in verdict.failures} == {64}


def test_an_option_of_the_kernel_alone_is_untried_until_it_has_choices():
    def kernel(x, mode=2):
        return row_sums(x) * (mode < 8)

    args = (torch.randn(4, 16),)
    assert "only the kernel has it" in {it.name: it.reason for it in verify(kernel, row_sums, args).untried}["mode"]
    assert verify(kernel, row_sums, args, {"mode": 4}, stress=False).ok
    assert verify(kernel, row_sums, args, choices={"mode": [4, 8]}).failures[0].when == ("mode is 8",)


def test_tensors_that_a_reference_zips_keep_one_length():
    def reference(x, table, lengths):
        return torch.stack([row[picks[:n]].sum() for row, picks, n in zip(x, table, lengths.tolist(), strict=False)])

    def kernel(x, table, lengths):
        return x.gather(1, table).where(torch.arange(table.shape[1]) < lengths[:, None], 0).sum(1)

    args = torch.randn(4, 32), torch.randint(32, (4, 4)), torch.tensor([4, 2, 3, 1])
    assert (verdict := verify(kernel, reference, args, effort=0.1)).ok, verdict


def test_a_minimum_that_passes_over_nan_fails():
    verdict = verify(lambda x: x.nan_to_num(torch.inf).amin(-1), lambda x: x.amin(-1), (randn(16, 64),), stress=False)
    assert "nan_and_inf" in {each.check for each in verdict.failures}


def test_a_scale_beside_a_result_may_be_fp32_and_the_result_may_not():
    def scaled(x, result=None, scale=None):
        top = x.float().abs().amax(-1)
        return (x / top[:, None]).to(result or x.dtype), top.to(scale or x.dtype)

    def passes(**dtypes):
        return verify(lambda x: scaled(x, **dtypes), scaled, (torch.randn(16, 64).bfloat16(),), stress=False).ok

    assert (passes(scale=torch.float32), passes(result=torch.float32)) == (True, False)


def test_the_noise_of_fp32_does_not_count_where_a_result_cancels():
    def reference(p, q):
        return (p * (p / q).log()).sum(-1)

    def kernel(p, q):
        return reference(p, q) + 3e-8

    assert (verdict := verify(kernel, reference, tuple(torch.randn(2, 16, 64).softmax(-1)), skip=["one"])).ok, verdict


def test_an_element_whose_effect_cancels_is_not_unread():
    """The first query of causal attention sees one key, so it has no gradient."""

    def reference(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def plain(q, k, v):
        hidden = torch.ones(q.shape[-2], k.shape[-2]).triu(1).bool()
        return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ v

    verdict = verify(reference, plain, tuple(randn(3, 2, 2, 24, 16)), effort=0.02, skip=["nan_and_inf"])
    assert not [each for each in verdict.failures if each.check == "unread_memory"], verdict


@pytest.mark.parametrize("seed", range(3))
def test_every_two_levels_meet(seed):
    factors = [Factor(name, "option", [Level(name, str(n), "", {}) for n in range(4)]) for name in "abcde"]
    pairs, met, count = Pairs(factors, lambda point: 1, 10, random.Random(seed)), set(), 0
    while point := pairs.propose():
        pairs.note(point)
        met, count = met | set(itertools.combinations(sorted(map(str, point.values())), 2)), count + 1
    assert len(met) == pairs.coverage()[0] == pairs.coverage()[1] == 10 * 16
    assert count < 50


TWO_THINGS = """
if x.shape[-1] % 128 == 0 and x.shape[-1] > 1000 and x.numel() < 4 * x.shape[-1]:
    return y * 1.5
"""


@pytest.mark.thorough
def test_a_built_in_op_is_searched_and_its_fault_can_be_repeated_accepted_and_mended(project):
    cell = ["--dtype=fp32", "--autocast=off", "--device=cpu", "--world-size=1"]
    target = project.norm(TWO_THINGS)
    project.write("matrix.yaml", matrix := f"kernels:\n  - {{name: mine, op: layer_norm, target: '{target}'}}\n")
    run = ["run", "--kernel=mine", *cell]
    first = project.run(*run, "--out=base")
    assert first.returncode == 1, first.stderr
    (found,) = project.results("base")["cells"]
    failure = found["checks"]["forward"]["failures"][0]
    assert len(failure["when"]) == 2
    assert " and ".join(failure["when"]) in first.stdout
    assert project.script(f"base/{found['repro']}").returncode == 1

    assert project.run("accept", "base").returncode == 0
    assert project.run(*run, "--no-advice").returncode == 0

    project.norm("")
    assert project.run(*run, "--out=new").returncode == 0
    gate = project.run("gate", "base", "new")
    assert gate.returncode == 0, gate.stdout
    project.write("matrix.yaml", matrix.replace("}", ", supports: {skip_profiles: [search]}}"))
    assert project.run(*run, "--out=less").returncode == 0
    assert "inputs of the search" in project.run("gate", "new", "less").stdout


def test_a_failure_keeps_its_own_input_if_the_shrunk_one_does_not_show_it():
    def kernel(x, y):
        return x / (x != 0), y / (y != 0)

    verdict = verify(kernel, lambda x, y: (x * 1, y * 1), (torch.randn(8, 16), torch.randn(8, 16)), effort=0.05)
    failures = [each for each in verdict.failures if each.profile == "zero_rows"]
    assert {each.tensor for each in failures} == {"output[0]", "output[1]"}
    assert all(kernel(*each.args)[int(each.tensor[-2])].isnan().any() for each in failures)
    assert any(each.when for each in failures)


def test_a_kernel_that_loops_over_pages_is_not_given_a_long_table_to_find_its_cost():
    def kernel(cache, table, lengths):
        widths.add(table.shape[1])
        for _ in range(int(lengths.sum()) // cache.shape[1]):
            cache.new_zeros(2**13)
        return paged_sums(cache, table, lengths)

    widths, args = set(), (torch.randn(8, 16, 32), torch.randperm(8).view(2, 4), torch.tensor([64, 40]))
    verdict = verify(kernel, paged_sums, args, skip=["search"])
    assert "costs the kernel far more" in str(verdict)
    assert 1031 <= max(widths) < 20_000
