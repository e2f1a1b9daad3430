"""The libraries' known issues, shown without the suite. When one of these fails, the library may have been fixed."""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.nn.functional as F


def off_by(got, due):
    return ((got.double() - due.double()).norm() / due.double().norm()).item()


@pytest.fixture
def rf_lstm():
    rf = pytest.importorskip("returnn.frontend")
    rf.select_backend_torch()

    def run(x, dtype=torch.float32):
        """Back-propagates the output's sum, and returns the recurrent weight's gradient."""
        time, batch, features = dims = [rf.Dim(size) for size in x.shape]
        lstm = rf.LSTM(features, rf.Dim(8))
        for name, old in list(lstm.named_parameters()):
            values = torch.linspace(-0.25, 0.25, old.raw_tensor.numel(), dtype=dtype).view_as(old.raw_tensor)
            setattr(lstm, name, rf.convert_to_tensor(values.requires_grad_(), dims=old.dims))
        zeros = rf.convert_to_tensor(torch.zeros(batch.dimension, 8, dtype=dtype), dims=[batch, lstm.out_dim])
        output, _ = lstm(rf.convert_to_tensor(x, dims=dims), state=rf.LstmState(h=zeros, c=zeros), spatial_dim=time)
        output.raw_tensor.sum().backward()
        return lstm.rec_weight.raw_tensor.grad

    return run


@pytest.mark.parametrize(("dtype", "autocast"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)])
def test_returnn_cannot_pack_the_other_half_dtype_under_autocast(rf_lstm, dtype, autocast):
    with torch.autocast("cpu", autocast), pytest.raises(RuntimeError, match="Unexpected floating ScalarType"):
        rf_lstm(torch.ones(3, 2, 4, dtype=dtype))


def test_returnn_inherits_the_onednn_error_under_autocast(rf_lstm):
    if torch.ops.mkldnn._is_mkldnn_fp16_supported():
        pytest.skip("this processor has native fp16")
    with torch.autocast("cpu", torch.float16), pytest.raises(RuntimeError, match="primitive descriptor"):
        rf_lstm(torch.ones(3, 2, 4))


def test_returnn_passes_mixed_dtypes_to_onednn(rf_lstm):
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("this processor has no native bf16")
    with pytest.raises(RuntimeError, match="primitive descriptor"):
        rf_lstm(torch.ones(3, 2, 4, dtype=torch.bfloat16))


def test_returnn_inherits_the_half_sums_over_the_steps(rf_lstm):
    x = torch.ones(2000, 1, 4)
    assert off_by(rf_lstm(x.half(), torch.float16), rf_lstm(x)) > 0.01


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_warprnnt_numba_has_a_plausible_loss_and_a_wrong_gradient(dtype):
    loss_of = pytest.importorskip("warprnnt_numba").RNNTLossNumba()
    logits = torch.randn(1, 100, 11, 11, generator=torch.Generator().manual_seed(0)).to(dtype)
    rest = [torch.tensor(values, dtype=torch.int32) for values in ([list(range(1, 11))], [100], [10])]
    half, wide = logits.clone().requires_grad_(), logits.float().requires_grad_()
    got, due = loss_of(half, *rest), loss_of(wide, *rest)
    (got + due).backward()
    assert 0 < off_by(got, due) < 0.05
    assert off_by(half.grad, wide.grad) > 0.1


def test_warprnnt_numba_overflows_its_sum_under_autocast():
    loss_of = pytest.importorskip("warprnnt_numba").RNNTLossNumba(reduction="sum")
    logits, ones = torch.tensor([0.0, 0, 10000]).repeat(4, 1, 2, 1), torch.ones(4, dtype=torch.int32)
    with torch.autocast("cpu", torch.float16):
        assert loss_of(logits, ones[:, None], ones, ones) == 80000
        assert loss_of(logits.half(), ones[:, None], ones, ones).isinf()


def liger():
    return importlib.import_module("liger_kernel.transformers.functional")


def rms_norm_overwrites_the_upstream_gradient():
    import triton.language as tl

    importlib.import_module("liger_kernel.ops.rms_norm").rsqrt = lambda x: tl.rsqrt(x)  # the interpreter lacks it
    upstream = torch.ones(2, 4)
    liger().liger_rms_norm(torch.randn(2, 4, requires_grad=True), torch.ones(4), 1e-5).backward(upstream)
    return not upstream.equal(torch.ones(2, 4))


def cross_entropy_overwrites_the_logits():
    logits = torch.ones(2, 4, requires_grad=True)
    liger().liger_cross_entropy(logits, torch.tensor([0, 1]))
    return not logits.equal(torch.ones(2, 4))


def cross_entropy_returns_transposed_logits_as_their_gradient():
    logits = torch.randn(4, 2, requires_grad=True)
    liger().liger_cross_entropy(logits.T, torch.tensor([0, 1])).backward()
    return logits.grad.equal(logits)


def cross_entropy_is_wrong_on_expanded_logits():
    logits, target = torch.arange(4.0, requires_grad=True).expand(2, 4), torch.tensor([0, 1])
    due = F.cross_entropy(logits, target)
    return off_by(liger().liger_cross_entropy(logits, target), due) > 0.1


@pytest.fixture(scope="module")
def interpreter():
    """A process of its own, since Triton reads the variable on import."""
    pytest.importorskip("liger_kernel")
    with pytest.MonkeyPatch.context() as patch, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        patch.setenv("TRITON_INTERPRET", "1")
        yield pool


@pytest.mark.parametrize(
    "fault",
    [
        rms_norm_overwrites_the_upstream_gradient,
        cross_entropy_overwrites_the_logits,
        cross_entropy_returns_transposed_logits_as_their_gradient,
        cross_entropy_is_wrong_on_expanded_logits,
    ],
)
def test_liger(interpreter, fault):
    assert interpreter.submit(fault).result()
