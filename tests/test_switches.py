"""PyTorch's switches of precision, as a user or a library such as transformers may have left them."""

import functools
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import backends, nn

from conformance import audit
from conformance.devices import device_named
from conformance.repro import script
from conformance.torch_compat import allow_tf32_in_cudnn
from conformance.torch_state import borrowed_state

from .support import ONLY_ONE, alone, messages

OWNERS = {"all": backends, "matmul": backends.cuda.matmul, "cudnn": backends.cudnn, "conv": backends.cudnn.conv}


def precisions():
    return [each.fp32_precision for each in (*OWNERS.values(), backends.cudnn.rnn)]


@pytest.fixture(autouse=True)
def _restored():
    with borrowed_state([], pinned=()):
        yield


@pytest.mark.parametrize("owner", OWNERS.values(), ids=OWNERS)
def test_an_audit_runs_without_tf32_and_leaves_it_on(owner):
    def look(*_):
        seen.update([*precisions(), backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32])

    owner.fp32_precision = "tf32"
    before, seen, model = precisions(), set(), nn.Linear(8, 8)
    model.register_forward_hook(look)
    result = audit(model, (torch.randn(4, 8),))
    assert (result.ok, result.environment.tf32, seen, precisions()) == (True, False, {"none", False}, before)


def test_no_switch_outlasts_the_import_or_the_call_that_set_it(lab, project):
    preamble = """
        b = torch.backends
        def meddle():
            b.fp32_precision = "tf32"
            b.cuda.matmul.allow_fp16_accumulation = b.cudnn.deterministic = b.mkldnn.deterministic = True
            b.cuda.allow_fp16_bf16_reduction_math_sdp(True)
        meddle()
    """
    body = """
        assert "tf32" not in [each.fp32_precision for each in (b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul)]
        assert not (b.cuda.matmul.allow_fp16_accumulation or b.cuda.fp16_bf16_reduction_math_sdp_allowed())
        assert not (b.cudnn.deterministic or b.mkldnn.deterministic)
        meddle()
    """
    supports = ONLY_ONE | {"skip_checks": "checkpoint"}  # its recomputation is a part of the same backward pass
    cells = lab.cells(
        "layer_norm", project.norm(body, preamble), supports, dtype="fp32", autocast="off,bf16", world_size=1
    )
    assert [cell.status for cell in cells] == ["pass", "pass"], messages(cells[0])


@pytest.mark.parametrize("owner", ["all", "matmul", "conv"])
def test_a_repro_script_on_cuda_turns_tf32_off_too(monkeypatch, owner):
    put = functools.partial(monkeypatch.setattr, raising=False)
    put(
        script,
        "case",
        SimpleNamespace(device="cuda", tf32=False, world_size=1, ranks=1, timeout=0, seed=0, rank_stride=0),
    )
    put(torch, "cuda", mock.MagicMock(device_count=lambda: 1))
    put(torch, "manual_seed", mock.Mock(side_effect=StopIteration))  # its set-up is over
    OWNERS[owner].fp32_precision = "tf32"
    with pytest.raises(StopIteration):
        script.main(rank=0)
    assert "tf32" not in precisions()


def _readings():
    """Of every switch, with the error that reading it raises where the older and the newer ones disagree."""
    matmul = backends.cuda.matmul
    readers = [torch.get_float32_matmul_precision, lambda: matmul.allow_tf32, lambda: backends.cudnn.allow_tf32]
    readers += [precisions, lambda: backends.mkldnn.matmul.fp32_precision, torch.is_anomaly_check_nan_enabled]
    readers += [lambda: getattr(matmul, "allow_fp16_reduced_precision_reduction_split_k", None)]
    for read in readers:
        try:
            yield read()
        except RuntimeError:
            yield "raises"


def _without_split_k():
    if hasattr(backends.cuda.matmul, "allow_fp16_reduced_precision_reduction_split_k"):
        backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)


CHANGES = {
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "no tf32 in cuDNN": lambda: allow_tf32_in_cudnn(False),
    **{name: functools.partial(setattr, owner, "fp32_precision", "tf32") for name, owner in OWNERS.items()},
    "ieee": lambda: setattr(backends.cuda.matmul, "fp32_precision", "ieee"),
    "split-K": _without_split_k,
    "check_nan": lambda: torch.set_anomaly_enabled(True, False),
}


def test_any_two_changes_of_the_settings_outlast_a_borrowing():
    for names in itertools.product(CHANGES, repeat=2):
        with borrowed_state([]):
            for name in names:
                CHANGES[name]()
            before = list(_readings())
            with borrowed_state([]):
                assert "raises" not in _readings()
            assert list(_readings()) == before, names


@pytest.mark.parametrize(("products", "expected"), [(None, "highest"), ("tf32", "high")])
def test_the_callers_tf32_holds_for_a_kernel_that_declares_it(products, expected):
    def kernel(x):
        seen.add(torch.get_float32_matmul_precision())
        return x @ x

    seen = set()
    torch.set_float32_matmul_precision("high")
    assert alone(kernel, lambda x: x @ x, (torch.randn(8, 8),), products=products).ok
    assert (seen, torch.get_float32_matmul_precision(), backends.cuda.matmul.allow_tf32) == ({expected}, "high", True)


def test_a_verdict_says_that_tritons_default_was_changed(monkeypatch):
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    assert "TRITON_F32_DEFAULT is ieee" in str(alone(torch.sin, torch.sin, (torch.randn(8, 8),)))


@pytest.mark.parametrize(("hip", "expected"), [(None, 94), ("6.4", None)])
def test_a_gfx_number_is_no_compute_capability(monkeypatch, hip, expected):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 4))
    assert device_named("cuda").compute_capability(1) == expected
