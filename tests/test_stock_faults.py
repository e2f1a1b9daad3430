"""Each built-in known issue, shown in plain PyTorch. The matrix must find it exactly where it is present."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn


def raises(function):
    with contextlib.suppress(RuntimeError):
        function()
        return False
    return True


def off_by(got, expected):
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()


def layer_norm_sums_in_half():
    bias = torch.zeros(8, requires_grad=True)
    F.layer_norm(torch.randn(8192, 8).bfloat16(), (8,), torch.ones(8), bias).sum().backward()
    return bias.grad[0] != 8192


def layer_norm_rounds_its_mean():
    def gradient(dtype):
        x = torch.tensor([[100, 100, 100, 100.5]], dtype=dtype, requires_grad=True)
        F.layer_norm(x, (4,), torch.ones(4, dtype=dtype))[0, 0].backward()
        return x.grad

    return off_by(gradient(torch.bfloat16), gradient(torch.float64)) > 0.05


def lstm_raises_under(dtype):
    return raises(lambda: torch.autocast("cpu", dtype)(nn.LSTM(4, 4))(torch.randn(3, 2, 4)))


def recurrent_sums_in_half(kind):
    module, x = kind(8, 8).half(), torch.ones(2000, 1, 8).half()
    module(x)[0].sum().backward()
    got, module = module.bias_hh_l0.grad.clone(), module.double()
    module.zero_grad()
    module(x.double())[0].sum().backward()
    return off_by(got, module.bias_hh_l0.grad) > 0.01


def lstm_cell_sums_in_its_cached_copy():
    cell = nn.LSTMCell(8, 8)

    def gradient(cache_enabled):
        state, total = None, 0
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=cache_enabled):
            for x in torch.ones(1000, 1, 8):
                state = cell(x, state)
                total = total + state[0].sum()
        return torch.autograd.grad(total, cell.weight_hh)[0]

    return off_by(gradient(True), gradient(False)) > 0.1


def rnnt_under_autocast(dtype):
    import torchaudio

    ones = torch.ones(64, dtype=torch.int32)
    logits = torch.tensor([0, 20], dtype=dtype).repeat(64, 100, 2, 1)
    with torch.autocast("cpu", dtype):
        return torchaudio.functional.rnnt_loss(logits, ones[:, None], 100 * ones, ones, blank=0, reduction="sum")


def attention_forgets_its_key_count():
    query, key, value = (torch.zeros(1, 1, 16, 8, requires_grad=True) for _ in range(3))
    F.scaled_dot_product_attention(query, key, value, torch.full((16, 16), -1e9)).sum().backward()
    return off_by(value.grad, torch.ones(8).expand_as(value)) > 0.01


def attention_sums_in_half():
    query, key, value = (torch.zeros(1, 1, rows, 8).bfloat16().requires_grad_() for rows in (262144, 8, 8))
    F.scaled_dot_product_attention(query, key, value).sum().backward()
    return off_by(value.grad, torch.full(value.shape, 262144 / 8)) > 0.02


def attention_swallows_nan():
    query, key, value = torch.randn(3, 1, 1, 3, 16)
    query[..., 1, 1] = torch.nan
    return F.scaled_dot_product_attention(query, key, value).isfinite().all()


def batch_norm_rounds_its_mean():
    y = nn.BatchNorm1d(1).bfloat16()(torch.tensor([[100], [100.5]]).bfloat16())
    return y.flatten().tolist() != [-1, 1]


def batch_norm_rounds_a_term_of_a_strided_gradient():
    x, upstream = torch.randn(2, 6, 1000, 2).bfloat16()

    def gradient(x):
        y = F.batch_norm(x.requires_grad_(), None, None, training=True, weight=torch.ones(1000).to(x.dtype))
        return torch.autograd.grad(y, x, upstream.to(x.dtype))[0]

    strided, expected = F.pad(x, (0, 3))[..., :2], gradient(x.double())
    return off_by(gradient(strided), expected) > 1.25 * off_by(gradient(x.clone()), expected)


def cross_entropy_loses_a_small_loss():
    loss = F.cross_entropy(torch.tensor([[6.0, 0.0]]).bfloat16(), torch.tensor([0]))
    return off_by(loss, torch.tensor(0.002476)) > 0.1


def cross_entropy_sums_in_half():
    total = F.nll_loss(torch.full((100, 1), -1.03125).bfloat16(), torch.zeros(100).long(), reduction="sum")
    return abs(total.item() - 103.125) > 1


def mse_loss_rounds_its_count():
    x = torch.ones(1_000_003, dtype=torch.float16, requires_grad=True)
    (1024 * F.mse_loss(x, torch.zeros_like(x))).backward()
    return off_by(x.grad[0], torch.tensor(2048 / 1_000_003)) > 0.005


def embedding_sums_in_half():
    table = torch.zeros(2, 1, dtype=torch.bfloat16, requires_grad=True)
    F.embedding(torch.zeros(8192).long(), table).sum().backward()
    return table.grad[0] == 256


def convolution_sums_in_half(dims, dtype):
    weight = torch.ones(4, 2, *[3] * dims, requires_grad=True)
    with torch.autocast("cpu", dtype):
        y = (F.conv1d, F.conv2d)[dims - 1](torch.full((8192, 2, *[3] * dims), 3.0), weight)
    y.sum().backward()
    return off_by(weight.grad, torch.full(weight.shape, 3 * 8192)) > 0.01


def group_norm_rounds_its_mean():
    def gradient(dtype):
        weight = torch.ones(2, dtype=dtype, requires_grad=True)
        F.group_norm(torch.tensor([[[100, 100], [100, 100.5]]], dtype=dtype), 1, weight)[0, 0, 0].backward()
        return weight.grad

    return off_by(gradient(torch.bfloat16), gradient(torch.float64)) > 0.05


def grouped_attention_sums_in_half():
    query, key, value = (torch.zeros(1, heads, 8, 8).bfloat16().requires_grad_() for heads in (512, 1, 1))
    F.scaled_dot_product_attention(query, key, value, enable_gqa=True).sum().backward()
    return off_by(value.grad, torch.full(value.shape, 512)) > 0.02


def kl_div_cancels():
    input, target = torch.tensor([[-3.5], [0.03]]).bfloat16()
    return (
        off_by(*(F.kl_div(input.to(each), target.to(each), reduction="sum") for each in (torch.bfloat16, torch.double)))
        > 0.1
    )


def kl_div_loses_a_small_targets_gradient():
    target = torch.tensor([1e-6], dtype=torch.float16, requires_grad=True)
    (F.kl_div(target.detach().log(), target, reduction="sum") / 64).backward()
    return off_by(target.grad, torch.tensor([1 / 64])) > 0.1


def after_steps(weight, gradient, steps=1, **settings):
    optimizer = torch.optim.AdamW([weight.requires_grad_()], **settings)
    for _ in range(steps):
        weight.grad = gradient
        optimizer.step()
    return weight.detach()


def adamw_leaves_bf16_weights(gradient, **settings):
    return after_steps(torch.tensor([1.5]).bfloat16(), torch.tensor([gradient]).bfloat16(), 200, **settings) == 1.5


def fused_adamw_ignores_strides():
    gradient = torch.randn(8, 16)[:, ::2]
    return off_by(*(after_steps(torch.zeros(8, 8), gradient, fused=fused) for fused in (True, False))) > 0.1


def flat_fp16(*shape):
    return torch.zeros(shape, dtype=torch.float16)


FAULTS = {
    "adamw bf16 off forward distance small_updates": lambda: adamw_leaves_bf16_weights(1.0, lr=2e-4, weight_decay=0),
    "adamw bf16 off forward distance decay": lambda: adamw_leaves_bf16_weights(0.0, lr=1e-3, weight_decay=0.1),
    "adamw fp16 off forward new_weight tiny": lambda: after_steps(flat_fp16(1), flat_fp16(1) + 1e-4).isinf(),
    "adamw/adamw_fused fp32 off strided exp_avg state": fused_adamw_ignores_strides,
    "attention bf16 off backward value one_key_head": grouped_attention_sums_in_half,
    "varlen_attention bf16 off backward value cancel_queries": attention_sums_in_half,
    "embedding bf16 off backward weight repeated": embedding_sums_in_half,
    "conv1d fp32 bf16 backward weight longest_batch": lambda: convolution_sums_in_half(1, torch.bfloat16),
    "conv2d fp32 fp16 backward weight cancel_batch": lambda: convolution_sums_in_half(2, torch.float16),
    "group_norm bf16 off backward weight offset": group_norm_rounds_its_mean,
    "kl_div bf16 off forward output close": kl_div_cancels,
    "kl_div fp16 off forward output tall": lambda: F.kl_div(
        flat_fp16(16400, 1) - 8, flat_fp16(16400, 1) + 1, reduction="batchmean"
    ).isinf(),
    "kl_div fp16 off backward target learned_target": kl_div_loses_a_small_targets_gradient,
    "attention bf16 off backward value tall": attention_sums_in_half,
    "attention fp32 off nan_and_inf output few_keys": attention_swallows_nan,
    "log_softmax bf16 off forward output many_rows": lambda: F.log_softmax(torch.tensor([6, 0]).bfloat16(), 0)[0] == 0,
    "cross_entropy bf16 off forward output many_rows": cross_entropy_sums_in_half,
    "attention fp32 off backward value rows_at_1e9": attention_forgets_its_key_count,
    "batch_norm bf16 off forward output offset": batch_norm_rounds_its_mean,
    "batch_norm bf16 off strided input long_channels": batch_norm_rounds_a_term_of_a_strided_gradient,
    "cross_entropy bf16 off forward output confident": cross_entropy_loses_a_small_loss,
    "cross_entropy fp16 off forward output tall": lambda: F.cross_entropy(
        flat_fp16(8192, 4000), torch.zeros(8192).long()
    ).isinf(),
    "gru fp16 off backward bias_hh_l0 long": lambda: recurrent_sums_in_half(nn.GRU),
    "log_softmax fp16 off forward output flat": lambda: F.log_softmax(flat_fp16(70000), 0)[0].isinf(),
    "mse_loss fp16 off forward output far": lambda: F.mse_loss(torch.tensor([300, 0]).half(), flat_fp16(2)).isinf(),
    "mse_loss fp16 off loss_scale input million": mse_loss_rounds_its_count,
    "mse_loss fp16+fp32 off runs - typical": lambda: raises(
        lambda: F.mse_loss(flat_fp16(2).requires_grad_(), torch.ones(2)).backward()
    ),
    "layer_norm bf16+fp32 off backward bias tall": layer_norm_sums_in_half,
    "layer_norm bf16 off backward input offset": layer_norm_rounds_its_mean,
    "lstm fp32 fp16 runs - typical": lambda: lstm_raises_under(torch.float16),
    "lstm fp32 bf16 runs - typical": lambda: lstm_raises_under(torch.bfloat16),
    "lstm fp16 off backward bias_hh_l0 long": lambda: recurrent_sums_in_half(nn.LSTM),
    "lstm_cell fp32 bf16 backward weight_hh long": lstm_cell_sums_in_its_cached_copy,
    "rnnt_loss bf16 bf16 runs - typical": lambda: raises(lambda: rnnt_under_autocast(torch.bfloat16)),
    "rnnt_loss fp16 fp16 forward output large_sum": lambda: rnnt_under_autocast(torch.float16).isinf(),
}


@functools.cache
def stock_cell(lab, op, dtype, autocast):
    op, _, kernel = op.partition("/")
    return lab.stock(op, kernel=kernel or "torch", dtype=dtype, autocast=autocast)[0]


@pytest.mark.parametrize("fault", sorted(FAULTS))
def test_the_matrix_agrees_with_plain_pytorch(lab, fault):
    op, dtype, autocast, *symptom = fault.split()
    cell = stock_cell(lab, op, dtype, autocast)
    if cell.status == "not_run":
        pytest.skip(cell.reason)
    torch.manual_seed(0)
    found = [[check, failure.tensor or "-", failure.profile] for check, failure in cell.failures()]
    assert (symptom in found) == bool(FAULTS[fault]())
    assert not cell.unexpected
