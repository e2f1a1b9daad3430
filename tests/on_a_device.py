"""The oracle on the kernel's device: on a GPU if there is one, and otherwise on the stand-in.

test_on_a_device.py runs these in a process of their own.
"""

import copy
import gc
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from conformance import Judge, assert_conforms, verify
from conformance.checking.engine import check_kernel
from conformance.checking.task import Task
from conformance.checking.verdict import CheckConfig
from conformance.devices import device_named
from conformance.spec.precision import Precision
from conformance.spec.profiles import Limits
from conformance.torch_compat import tree_map_only

from .plain_kernels import RoundingOnce, attention, randn, rms_norm, rounding_once, router, swiglu
from .support import checks_of, light_profiles_of, op_named, text_of

if torch.cuda.is_available():
    DEVICE, State = torch.device("cuda", 0), None
else:
    from .stand_in import DEVICE, State

pytestmark = pytest.mark.usefixtures("seeded")
on_the_stand_in = pytest.mark.skipif(State is None, reason="only the stand-in counts bytes and can be made smaller")
QUICK = ["usual", "long", "many", "cancel", "huge", "tiny", "minute", "subnormal", "far_below", "far_above", "negative"]
ON_THE_CPU = "the oracle worked on the CPU"


def moved(values):
    return tree_map_only(torch.Tensor, lambda t: t.detach().to(DEVICE).requires_grad_(t.requires_grad), values)


def paged(query, cache, table, lengths):
    keys = cache[table].flatten(1, 2)
    used = torch.arange(keys.shape[1], device=query.device) < lengths[:, None]
    return ((keys @ query[..., None]).squeeze(-1).masked_fill(~used, -torch.inf).softmax(-1)[:, None] @ keys).squeeze(1)


def counted(x, ids):
    counts = torch.zeros(len(x), dtype=torch.long, device=x.device)
    counts.index_add_(0, ids, torch.ones_like(ids))
    return x * (1 + counts[:, None])


CASES = {
    "swiglu": (swiglu, lambda: randn(2, 16, 64).unbind()),
    "rms_norm": (rms_norm, lambda: (randn(16, 64), randn(64))),
    "attention": (attention, lambda: randn(3, 2, 12, 16).unbind()),
    "router": (router, lambda: (randn(32, 8),)),
    "relu": (lambda x, w: F.relu(x @ w) @ w.T, lambda: (randn(16, 32), randn(32, 24))),
    "cross_entropy": (F.cross_entropy, lambda: (randn(16, 40), torch.randint(40, (16,)))),
    "paged": (paged, lambda: (randn(3, 16), randn(10, 4, 16), torch.randint(10, (3, 5)), torch.tensor([20, 7, 13]))),
    "counted": (counted, lambda: (randn(16, 8), torch.randint(16, (24,)))),
}


@pytest.mark.parametrize("error", [1, 1.1])
@pytest.mark.parametrize("name", CASES)
def test_the_verdict_is_that_of_the_cpu(name, error):
    reference, make = CASES[name]
    args, kernel = make(), rounding_once(lambda x, *rest: reference(x * error + (error - 1), *rest))
    here, there = (verify(kernel, reference, each, dtype="bf16", stress=False) for each in (args, moved(args)))
    assert (there.ok, checks_of(there), ON_THE_CPU in text_of(there)) == (error == 1, checks_of(here), False), there
    if State:
        assert re.findall("would notice.*", str(here)) == re.findall("would notice.*", str(there))


@pytest.mark.parametrize("name", ["cross_entropy", "paged"])
def test_no_derived_index_breaks_the_device(name):
    reference, make = CASES[name]
    skip = [*QUICK, "strided", "between_calls", "nan_and_inf", "checkpoint", "frozen"]
    verdict = verify(rounding_once(reference), reference, moved(make()), dtype="bf16", skip=skip, effort=0.25)
    assert verdict.ok, verdict
    assert ("one_rows" in str(verdict), ON_THE_CPU in text_of(verdict)) == (True, False)


def test_a_reference_that_goes_out_of_bounds_is_blamed_and_the_device_lives():
    args = moved((randn(8, 4), torch.arange(8)))
    verdict = verify(lambda x, ids: x[ids], lambda x, ids: x[ids + 1], args, stress=False)
    assert "the reference raised IndexError" in text_of(verdict)
    assert torch.ones(2, device=DEVICE).sum().item() == 2


@on_the_stand_in
def test_a_kernel_that_breaks_its_device_is_told_on_which_input(monkeypatch):
    def kernel(x):
        return x.index_select(0, torch.arange(max(2, len(x)), device=x.device)) * 2

    monkeypatch.setattr(State, "is_broken", False)
    skip = [*QUICK, "other_batches"]
    with pytest.raises(AssertionError, match="CRASH") as raised:
        assert_conforms(kernel, lambda x: x * 2, moved((randn(8, 4),)), dtype=["bf16", "fp16"], skip=skip)
    assert 'forward left its device unusable (device-side assert triggered) on "one_rows"' in str(raised.value)
    assert ("x of shape [1, 4]" in str(raised.value), "fp16" in str(raised.value)) == (True, False)


def test_modules_and_captured_weights():
    module = nn.Sequential(nn.Linear(32, 16), nn.BatchNorm1d(16), nn.GELU()).to(DEVICE)
    (x, weight), reference = moved((randn(24, 32), randn(32))), copy.deepcopy(module)
    verdicts = [verify(RoundingOnce(module), reference, (x,), dtype="bf16", stress=False)]
    verdicts += [
        verify(lambda x, w=w: x * w(), lambda x: x * weight, (x,), stress=False) for w in (weight.clone, weight.detach)
    ]
    assert [(each.ok, ON_THE_CPU in text_of(each)) for each in verdicts] == [(True, False)] * 2 + [(False, False)]


def test_autocast_holds_for_an_operator_that_has_a_mask_on_the_device():
    query, mask = moved((randn(2, 12, 16), torch.rand(12, 12) < 0.9))

    def attend(query, mask):
        return F.scaled_dot_product_attention(query, query, query, mask)

    assert (verdict := verify(attend, attend, (query, mask), autocast="bf16", stress=False, skip=["nan_and_inf"])).ok, (
        verdict
    )
    assert float(re.search(r"an error of ([\d.]+)%", str(verdict))[1]) > 0.5


def test_a_wrong_guess_at_the_batch_leaves_the_oracle_on_the_device():
    args = moved((randn(12), randn(4, 8), randn(8, 12)))
    verdict = verify(torch.addmm, torch.addmm, args, skip=[*QUICK, "search"], effort=0.1)
    assert (verdict.ok, ON_THE_CPU in text_of(verdict)) == (True, False), verdict


def test_a_reference_that_needs_the_cpu_gets_it():
    def reference(x, lengths):
        return x * int(lengths.numpy().sum())

    verdict = verify(lambda x, lengths: x * 6, reference, moved((randn(8, 8), torch.tensor([4, 2]))), stress=False)
    assert (verdict.ok, "since the reference needs it" in text_of(verdict)) == (True, True), verdict


@pytest.mark.parametrize("name", ["layer_norm", "cross_entropy", "attention", "embedding"])
def test_a_built_in_op_is_judged_there(name):
    op, stock = op_named(name), {"attention": F.scaled_dot_product_attention}.get(name) or getattr(F, name)
    config = CheckConfig(Precision(), Limits(**light_profiles_of(name)), only_profiles=(op.profiles[0].name,))
    verdict = check_kernel(stock, Task(op, config), device_named(DEVICE.type), advise=False)
    assert (verdict.checks["backward"].status, ON_THE_CPU in str(verdict.notes)) == ("pass", False)


@on_the_stand_in
@pytest.mark.parametrize(("shape", "stress"), [((512, 2049), False), ((16, 64), True)])
def test_a_pass_sends_hardly_anything_to_the_host(shape, stress):
    def kernel(*args):
        made.append((result := rounding_once(swiglu)(*args)).nbytes)
        return result

    made, args, before = [], moved(randn(2, *shape).bfloat16().unbind()), State.to_host
    assert verify(kernel, swiglu, args, stress=stress, effort=0.25).ok
    assert State.to_host - before < 0.01 * sum(made)


@on_the_stand_in
@pytest.mark.parametrize("room", [16, 24])
@pytest.mark.parametrize("keeps", [False, True])
def test_a_full_device_costs_no_verdict(monkeypatch, room, keeps):
    """In multiples of one input: enough for the kernel, but not for all of the oracle's work beside it."""
    args = moved(randn(2, 64, 256).unbind())
    monkeypatch.setattr(State, "capacity", State.held + room * args[0].nbytes)
    judge = Judge(swiglu, args, stress=False, skip=["between_calls", "strided"])
    verdict = judge(swiglu) if keeps else judge.once(swiglu)
    assert (verdict.ok, "since the device was full" in text_of(verdict)) == (True, True), verdict


@on_the_stand_in
def test_a_device_without_fp64_leaves_the_work_to_the_cpu(monkeypatch):
    monkeypatch.setattr(State, "has_fp64", False)
    args = moved(randn(2, 16, 64).unbind())
    assert [verify(each, swiglu, args, skip=[*QUICK, "search"]).ok for each in (swiglu, torch.mul)] == [True, False]


@on_the_stand_in
def test_no_call_leaves_its_tensors_to_the_garbage_collector():
    def kernel(*args):
        held.append(State.held)
        return swiglu(*args)

    held, args = [], moved(randn(2, 64, 256).unbind())
    gc.collect()
    gc.disable()
    try:
        before = State.held
        assert verify(kernel, swiglu, args, stress=False).ok
        assert (held[-1] < 1.5 * held[0], State.held) == (True, before)
    finally:
        gc.enable()
