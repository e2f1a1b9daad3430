"""The libraries' known issues, shown without the suite. When one of these fails, the library may have been fixed."""

import pytest
import torch


def off_by(got, expected):
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()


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
    got, expected = loss_of(half, *rest), loss_of(wide, *rest)
    (got + expected).backward()
    assert 0 < off_by(got, expected) < 0.05
    assert off_by(half.grad, wide.grad) > 0.1


def test_warprnnt_numba_stops_adding_to_a_long_loss_in_bf16():
    loss_of = pytest.importorskip("warprnnt_numba").RNNTLossNumba()
    logits = torch.zeros(1, 1000, 2, 4)
    rest = [torch.tensor(values, dtype=torch.int32) for values in ([[1]], [1000], [1])]
    assert loss_of(logits.bfloat16(), *rest) < 0.6 * loss_of(logits, *rest)


def test_warprnnt_numba_overflows_its_sum_under_autocast():
    loss_of = pytest.importorskip("warprnnt_numba").RNNTLossNumba(reduction="sum")
    logits, ones = torch.tensor([0.0, 0, 10000]).repeat(4, 1, 2, 1), torch.ones(4, dtype=torch.int32)
    with torch.autocast("cpu", torch.float16):
        assert loss_of(logits, ones[:, None], ones, ones) == 80000
        assert loss_of(logits.half(), ones[:, None], ones, ones).isinf()
