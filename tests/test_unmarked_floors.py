"""The two floors that need no `store` marks."""

import pytest
import torch
import torch.nn.functional as F
from conformance.cases.kernels.eager import varlen_attention

from conformance import verify
from conformance.checking.engine import check_kernel
from conformance.checking.task import Task
from conformance.checking.verdict import CheckConfig
from conformance.deriving.profiles import KINDS
from conformance.devices import device_named

from .plain_kernels import randn, rounding_once, router
from .support import messages, op_named

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("seeded")]
DTYPES = ["fp32", "fp16", "bf16"]


def passes(kernel, reference, *args, dtype="bf16", **settings):
    verdict = verify(kernel, reference, args, dtype=dtype, stress=False, **settings)
    assert verdict.ok or verdict.failures, verdict
    return verdict.ok


def test_stepwise_allows_the_roundings_of_the_reference_as_written_and_fused_does_not():
    def reference(x):
        return (x + 50) - 50

    assert passes(reference, reference, randn(16, 64))
    assert not passes(reference, reference, randn(16, 64), floor="fused")
    assert not passes(reference, lambda x: reference(x.float()).to(x.dtype), randn(16, 64))


def test_a_single_op_allows_no_rounded_statistic():
    def by_steps(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred * centred.square().mean(-1, keepdim=True).add(1e-5).rsqrt()

    assert passes(by_steps, by_steps, randn(16, 64) + 100)
    assert not passes(by_steps, lambda x: F.layer_norm(x, (64,)), randn(16, 64) + 100)
    assert not passes(by_steps, by_steps, randn(16, 64) + 100, floor="fused")


def test_the_truth_is_in_fp64_even_where_the_reference_says_float():
    def reference(x):
        return (x.float() + 1e5) - 1e5

    assert passes(torch.clone, reference, torch.randn(16, 64), dtype="fp32")
    assert passes(reference, reference, torch.randn(16, 64), dtype="fp32")


def test_an_overflow_that_the_truth_shares_is_no_fault():
    x = torch.linspace(0, 20, 1024).view(16, 64)
    assert passes(torch.exp, torch.exp, x, dtype="fp16")
    assert not passes(lambda x: x.exp() / 1e5, lambda x: x.exp() / 1e5, x, dtype="fp16")


KINKED = {
    "relu": lambda x, w: F.relu(x @ w),
    "clamp": lambda x, w: (x @ w).clamp(-4, 4),
    "hardtanh": lambda x, w: F.hardtanh(x @ w / 8),
    "amax": lambda x, w: (x @ w).amax(-1),
    "max": lambda x, w: (x @ w).max(-1),
    "maximum": lambda x, w: torch.maximum(x @ w, 3 * x),
    "pool": lambda x, w: F.max_pool1d(x @ w, 4),
    "argmax": lambda x, w: (x @ w).argmax(-1),
    "router": lambda x, w: router(x @ w / 8),
    "quantise": lambda x, w: (x @ w).round().to(torch.int8),
}


@pytest.mark.parametrize("name", KINKED)
def test_either_side_of_a_kink_is_right(name):
    reference, args = KINKED[name], (randn(512, 64), randn(64, 64))
    assert passes(reference, reference, *args, dtype=DTYPES)
    assert passes(rounding_once(reference), reference, *args, dtype=DTYPES)
    assert passes(reference, reference, *args, floor="fused")


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("relu", lambda x, w: F.relu(x @ w).detach() + (x @ w - (x @ w).detach())),
        ("relu", lambda x, w: F.leaky_relu(x @ w, 0.05)),
        ("clamp", lambda x, w: (x @ w).clamp(-4, 4.25)),
        ("amax", lambda x, w: (x @ w)[:, :-4].amax(-1)),
        ("argmax", lambda x, w: (x @ w)[:, :-1].argmax(-1)),
        ("quantise", lambda x, w: (x @ w).to(torch.int8)),
    ],
)
def test_a_kink_excuses_no_fault_beside_it(name, kernel):
    assert not passes(kernel, KINKED[name], randn(512, 64), randn(64, 64))


def test_a_row_sum_from_the_forward_pass_need_not_cancel_beside_huge_scores():
    far_below = ("head_size=384,values=far_below",)
    task = Task(op_named("varlen_attention"), CheckConfig(found=far_below, only_profiles=far_below, searches=False))
    verdict = check_kernel(varlen_attention, task, device_named("cpu"), advise=False)
    assert (verdict.status, *verdict.profiles) == ("pass", *far_below), messages(verdict)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    "reference",
    [
        lambda x: x.clamp(max=2.8),
        lambda x: F.hardtanh(x, -1, 2.8),
        lambda x: 4 * x.detach() + (x >= 2.8) * (x <= 2.8),
        lambda x: 4 * x.detach() + (x > torch.tensor(2.8)),
    ],
)
def test_a_threshold_may_be_rounded_to_the_dtype_that_it_meets(reference, dtype):
    x = torch.randn(8, 64).to(dtype).index_fill(1, torch.arange(8), 2.8).requires_grad_()
    assert verify(reference, reference, (x,), stress=False).ok
    assert verify(rounding_once(reference), reference, (x,), stress=False).ok
    assert verify(lambda x: reference(x + 0.1), reference, (x,), stress=False).failures


def test_a_fill_is_found_by_equality_though_its_dtype_has_rounded_it():
    def reference(x):
        return x.masked_fill(x == -10000.0, 0)

    x = torch.randn(8, 64).bfloat16().index_fill(1, torch.arange(8), -10000.0)
    assert verify(reference, reference, (x,), stress=False).ok
    assert verify(torch.clone, reference, (x,), stress=False).failures


@pytest.mark.parametrize(("share", "is_sound"), [("first", True), ("last", True), ("even", True), ("whole", False)])
def test_tied_elements_share_one_gradient(share, is_sound):
    def kernel(x):
        pairs = x[..., : x.shape[-1] // 2 * 2].unflatten(-1, (-1, 2))
        top = pairs.detach().amax(-1)
        tied = (pairs == top[..., None]).to(x.dtype)
        shares = {
            "first": tied * (tied.cumsum(-1) == 1),
            "last": tied * (tied.flip(-1).cumsum(-1) == 1).flip(-1),
            "even": tied / tied.sum(-1, keepdim=True),
            "whole": tied,
        }
        return top + ((pairs - pairs.detach()) * shares[share]).sum(-1)

    x = torch.randn(2, 4, 16).relu().bfloat16().requires_grad_()
    verdict = verify(kernel, lambda x: F.max_pool1d(x, 2), (x,), stress=False)
    assert (verdict.ok, bool(verdict.failures)) == (is_sound, not is_sound), verdict


def test_nearly_equal_terms_need_not_cancel_as_exactly_as_rounding_makes_them():
    def divergence(student, teacher):
        return (teacher.softmax(-1) * (teacher.log_softmax(-1) - student.log_softmax(-1))).sum(-1)

    args, others = (randn(16, 64), randn(16, 64)), {*KINDS, "search"} - {"subnormal"}
    assert (verdict := verify(rounding_once(divergence), divergence, args, dtype=DTYPES, skip=others)).ok, verdict


@pytest.mark.parametrize(("kept", "is_sound"), [(500, True), (501, True), (520, False)])
def test_a_filter_may_cut_on_either_side_of_a_tie(kept, is_sound):
    def top_p(x):
        mass = x.softmax(-1)
        return x.masked_fill(mass.cumsum(-1) - mass > 0.5, -torch.inf)

    def kernel(x):
        return x.masked_fill(torch.arange(1000) >= kept, -torch.inf)

    flat = torch.randn(8, 1).repeat(1, 1000)
    verdict = verify(kernel, top_p, (flat,), stress=False, skip=["nan_and_inf", "between_calls", "strided"])
    assert (verdict.ok, bool(verdict.failures)) == (is_sound, not is_sound), verdict


@pytest.mark.parametrize(("nudge", "is_sound"), [(1e-7, True), (-1e-7, True), (0.3, False)])
def test_so_it_may_after_a_sort_of_equal_values(nudge, is_sound):
    def top_p(x, nudge=0):
        ordered, order = x.sort()
        is_cut = ordered.softmax(-1).cumsum(-1) <= 0.1 + nudge
        return x.masked_fill(is_cut.scatter(1, order, is_cut), -torch.inf)

    flat, skip = torch.randn(8, 1).repeat(1, 200), ["nan_and_inf", "between_calls", "strided"]
    verdict = verify(lambda x: top_p(x, nudge), lambda x: top_p(x), (flat,), stress=False, skip=skip)
    assert (verdict.ok, bool(verdict.failures)) == (is_sound, not is_sound), verdict


def test_a_gradient_at_a_pole_may_have_either_sign():
    x = (-torch.rand(64) - 0.1).index_fill(0, torch.arange(4), 0).requires_grad_()
    assert passes(lambda x: (-x.expm1()).log(), lambda x: (-x.exp()).log1p(), x, dtype="fp32")


def test_a_sigmoids_gradient_may_lose_either_tail():
    x = torch.cat([torch.randn(8, 64), torch.randn(8, 64) - 20]).requires_grad_()
    assert passes(lambda x: (-x).sigmoid(), lambda x: 1 - x.sigmoid(), x, dtype="fp32")


@pytest.mark.parametrize("given", [{}, {"betas": (0.9, 0.9999)}])
def test_a_kernel_may_get_a_decay_in_fp32(given):
    def second_moment(gradient, betas=(0.9, 0.999)):
        return (1 - betas[1]) * gradient.square()

    def in_dtype(dtype):
        return lambda x, betas=(0.9, 0.999): (1 - torch.tensor(betas[1], dtype=dtype).float()) * x.square()

    assert passes(in_dtype(torch.float32), second_moment, randn(32, 64), dtype="fp32", kwargs=given)
    assert not passes(in_dtype(torch.float16), second_moment, randn(32, 64), dtype="fp32", kwargs=given)


def test_an_elus_gradient_may_come_from_its_stored_output():
    x = torch.cat([torch.randn(8, 64), torch.randn(8, 64) - 4]).requires_grad_()
    assert passes(lambda x: F.elu(x.clone(), inplace=True), F.elu, x)
    assert not passes(lambda x: F.elu(x.where(x > -2, x.detach())), F.elu, x)


def test_a_norm_below_the_eps_of_cosine_similarity_is_left_out():
    def kernel(a, b):
        return (F.normalize(a, eps=1e-8) * F.normalize(b, eps=1e-8)).sum(-1)

    others = {*KINDS, "search"} - {"minute", "zero_rows"}
    verdict = verify(kernel, lambda a, b: F.cosine_similarity(a, b), (randn(8, 64), randn(8, 64)), skip=others)
    assert verdict.ok, verdict
    assert "zero_rows" in verdict.settings[0].cell.profiles
