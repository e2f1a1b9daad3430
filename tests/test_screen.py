"""The savings of an assertion leave its verdict as it is: the screen, the few rows, and the number of cores."""

import math
import pickle
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from conformance import assert_conforms, verify
from conformance.checking.engine import check_kernel
from conformance.checking.task import Task
from conformance.checking.verdict import CheckConfig
from conformance.deriving.example import Plain
from conformance.deriving.op import Derivation
from conformance.devices import device_named
from conformance.oracle import expected, place
from conformance.oracle.compare import compare
from conformance.oracle.random_tensors import HUGE, drawn
from conformance.spec.precision import Precision
from conformance.spec.profiles import Limits

from .plain_kernels import attention, randn, rms_norm, rounding_once, router, swiglu
from .support import alone, checks_of, op_named, problem_of, seeded_examples, text_of

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("seeded")]
REFERENCES = {
    swiglu: [(16, 64)] * 2,
    rms_norm: [(16, 64), (64,)],
    attention: [(2, 16, 16)] * 3,
    router: [(32, 8)],
    (lambda x, w: F.relu(x @ w)): [(16, 32), (32, 32)],
    (lambda x: x.exp() / x.exp().sum(-1, keepdim=True)): [(16, 40)],
}
# Each takes a result and a size in roundings.
FAULTS = {
    "none": lambda y, size: y,
    "gain": lambda y, size: y * (1 + size),
    "shift": lambda y, size: y + size * y.detach().abs().mean() / 8,
    "one row": lambda y, size: torch.cat([y[:1] * (1 + 4 * size), y[1:]]),
    "one element": lambda y, size: y * (1 + 8 * size * (torch.arange(y.numel()) == 5).view(y.shape)),
    "small ones": lambda y, size: y * (y.abs() > size * y.abs().mean()),
    "gradient": lambda y, size: y + size * (y - y.detach()),
    "strided": lambda y, size: y,
}
SHORT = ("example", "large", "offset", "zero_rows", "narrow_rows", "signed")


@seeded_examples(30)
@given(
    st.sampled_from(list(REFERENCES)),
    st.sampled_from(list(FAULTS)),
    st.floats(-2, 4),
    st.sampled_from(["fp32", "fp16", "bf16"]),
    st.booleans(),
    st.integers(0, 99),
)
def test_the_screen_changes_no_verdict(reference, fault, exponent, dtype, is_fused, seed):
    def faulty(x, *rest):
        result = reference(x * (1 + size * (fault == "strided" and not x.is_contiguous())), *rest)
        return FAULTS[fault](result, size) if torch.is_tensor(result) else result

    def outcome(config):
        verdict = check_kernel(kernel, Task(op, config), device_named("cpu"), advise=False)
        return verdict.status, verdict.resolution, [(check, each.message) for check, each in verdict.failures()]

    torch.manual_seed(seed)
    precision = Precision.named(dtype, "off")
    size, kernel = 2**exponent * max(precision.inputs.eps, 2**-19), rounding_once(faulty) if is_fused else faulty
    op = Derivation(Plain(reference, [randn(*shape) for shape in REFERENCES[reference]], stress=seed % 2), kernel).op()
    limits = Limits(skip_checks=["nan_and_inf", "checkpoint", "frozen"])
    config = CheckConfig(precision, limits, seed, only_profiles=SHORT, reports_figures=False)
    assert outcome(config) == outcome(replace(config, screens=False))


@seeded_examples(150)
@given(
    st.sampled_from(["layer_norm", "softmax", "swiglu", "linear"]),
    st.sampled_from(["fp32", "fp16", "bf16"]),
    st.sampled_from(list(FAULTS)),
    st.floats(-2, 4),
)
def test_no_error_is_smaller_against_the_screen_than_against_the_floor(name, dtype, fault, exponent):
    precision = Precision.named(dtype, "off")
    oracle = expected.Expected(problem_of(op_named(name), precision))
    for key, screen in oracle.screen.items():
        got = FAULTS[fault](screen.truth, 2**exponent * precision.inputs.eps).to(precision.inputs.dtype)
        screened, judged = (compare(got, each, math.inf) for each in (screen, oracle.floor[key]))
        assert (screened.whole >= judged.whole, screened.budget_used > 1 or judged.budget_used <= 1) == (True, True)


@pytest.fixture
def floors(monkeypatch):
    """The number of elements in each problem whose floor is drawn."""
    drawn, floor_of = [], expected.floor_of
    monkeypatch.setattr(
        expected, "floor_of", lambda runs, screen: drawn.append(runs.problem.elements) or floor_of(runs, screen)
    )
    return drawn


def test_a_pass_draws_one_floor_until_it_is_printed(floors):
    verdict = verify(rounding_once(swiglu), swiglu, randn(2, 16, 64).unbind(), dtype="bf16", skip=["cancel", "search"])
    assert (verdict.ok, floors) == (True, [2048])
    assert ["under fused" in str(verdict) for _ in range(2)] == [True, True]
    assert floors == [2048, 2048]


def test_a_pass_can_be_sent_to_another_process():
    verdict = alone(lambda x: x.sin(), torch.sin, (randn(8, 8),))
    assert "under fused" in str(pickle.loads(pickle.dumps(verdict)))


def large():
    return randn(2, 1024, 520).unbind()


def counting(kernel, rows):
    return lambda *args: rows.append(len(args[0])) or kernel(*args)


@pytest.mark.parametrize("args", [large, lambda: lambda rows=1024, width=520: randn(2, rows, width).unbind()])
def test_a_large_example_is_run_whole_once_and_has_no_floor(floors, args):
    verdict = alone(counting(rounding_once(swiglu), rows := []), swiglu, args(), dtype="bf16")
    assert (verdict.ok, rows.count(1024), max(floors)) == (True, 1, 2 * 128 * 520)
    assert "on a part of the example: rows 1,024 → 128" in text_of(verdict)


@pytest.mark.parametrize(
    ("fault", "checks"),
    [
        (lambda a, b: swiglu(a, b) * (1 + 0.1 * (torch.arange(len(a)) == 1000)[:, None]), {"forward", "backward"}),
        (lambda a, b: swiglu(a, b) * (1 + 0.1 * (not torch.is_grad_enabled())), {"no_grad"}),
        (lambda a, b: swiglu(a, b) * (1 + 0.1 * (not torch.is_grad_enabled() and len(a) < 1024)), set()),
    ],
    ids=["in a late row", "in behaviour", "only at a size that was not asked for"],
)
def test_a_large_example_decides(fault, checks):
    assert checks_of(alone(fault, swiglu, large(), skip=["checkpoint", "strided", "between_calls"])) == checks


@pytest.mark.parametrize("elsewhere", [torch.zeros_like, lambda a: a.view(1024, -1)], ids=["wrong", "raises"])
def test_a_kernel_for_one_size_has_its_behaviour_judged_at_that_size(elsewhere):
    def kernel(a, b):
        return swiglu(a, b) * (1 + 0.1 * (not torch.is_grad_enabled())) if len(a) == 1024 else elsewhere(a) * b

    skip = ["checkpoint", "strided", "between_calls", "nan_and_inf", "frozen"]
    assert checks_of(alone(kernel, swiglu, large(), skip=skip)) == {"no_grad"}


def test_the_profiles_of_a_large_example_are_derived_from_a_part_of_it():
    def reference(query, cache, table):
        sizes.append(cache.numel())
        keys = cache[table].flatten(1, 2)
        return attention(query[:, None], keys, keys).squeeze(1)

    sizes, args = [], (torch.randn(40, 64), torch.randn(2048, 16, 64), torch.randint(2048, (40, 6)))
    assert_conforms(
        rounding_once(reference), reference, args, dtype="bf16", skip=["long", "many", "cancel", "odd", "usual"]
    )
    assert sizes.count(args[1].numel()) == 4  # the truth, the kernel, and two to see that `table` holds no lengths


def test_the_number_of_cores_changes_no_verdict():
    def told(cores):
        torch.set_num_threads(cores)
        return [
            str(
                alone(
                    rounding_once(lambda x, e=e: x.softmax(-1) * e),
                    lambda x: x.softmax(-1),
                    (x,),
                    dtype="bf16",
                    skip=skip,
                )
            )
            for e in (1, 1.02)
        ]

    x, before, skip = randn(260, 1031), torch.get_num_threads(), ["strided", "between_calls", "nan_and_inf", "frozen"]
    try:
        assert told(1) == told(3)
    finally:
        torch.set_num_threads(before)


@seeded_examples(25)
@given(
    st.sampled_from([(700,), (41, 37), (100, 3), (5, 300)]),
    st.integers(0, 299),
    st.sampled_from([3, 30, 300, math.inf]),
)
def test_the_size_of_the_pieces_changes_no_error(shape, at, miss):
    floor = expected.Expected(problem_of(Derivation(Plain(torch.sin, [randn(*shape)])).op(), Precision())).floor[
        "output", "output"
    ]
    got = floor.truth.float()
    got.view(-1)[-at] += miss * 1e-6
    whole = compare(got, floor, math.inf)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(place, "_PIECE_ON_HOST", 64)
        parts = compare(got, floor, math.inf)
    assert (parts.whole, parts.part, parts.max_abs) == pytest.approx((whole.whole, whole.part, whole.max_abs))
    assert (parts.worst, parts.bound.elements) == (whole.worst, whole.bound.elements)


def test_a_huge_draw_looks_independent():
    values = drawn(torch.randn, (HUGE // 4096, 4096), place.HOST, torch.Generator().manual_seed(0))
    assert values.std().item() == pytest.approx(1, abs=0.02)
    assert [(values.sum(dim).std() / values.shape[dim] ** 0.5).item() for dim in (0, 1)] == pytest.approx(
        [1, 1], abs=0.15
    )
    assert torch.linalg.svdvals(values[:256]).amax() < 1.1 * (64 + 16)
