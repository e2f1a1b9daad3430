"""PyTorch's switches of precision, as a user or a library such as transformers may have left them."""

import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import backends, nn

from conformance import audit
from conformance.repro import script
from conformance.torch_state import borrowed_state

from .support import ONLY_ONE, messages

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
