"""Each built-in known issue of CUDA, shown in plain PyTorch. The matrix must find it exactly where it is present."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from .test_stock_faults import off_by, raises

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def heads(dtype):
    return torch.randn(3, 2, 3, 24, 16, device="cuda", dtype=dtype)


def attention_keeps_the_first_strides():
    query, key, value = (each.requires_grad_() for each in heads(torch.float16))
    upstream = torch.randn_like(query)
    permuted = upstream.transpose(0, 1).contiguous().transpose(0, 1)
    first, second = (
        torch.autograd.grad(F.scaled_dot_product_attention(query, key, value), value, each)[0]
        for each in (upstream, permuted)
    )
    return off_by(second, first) > 0.1


def attention_attends_to_hidden_keys():
    hidden = torch.zeros(2, 1, 24, 24, dtype=torch.bool, device="cuda")
    return F.scaled_dot_product_attention(*heads(torch.float16), attn_mask=hidden).any()


def attention_wholly_masked_with(fill):
    query, key, value = heads(torch.float32)
    mask = torch.full((2, 1, 24, 24), fill, device="cuda")
    return F.scaled_dot_product_attention(0 * query, key, value.requires_grad_(), attn_mask=mask), value


def attention_forgets_its_key_count():
    output, value = attention_wholly_masked_with(-1e9)
    return torch.autograd.grad(output.sum(), value)[0].mean() > 2


def cross_entropy_counts_in_fp16():
    logits = torch.zeros(66000, 4, device="cuda", dtype=torch.float16, requires_grad=True)
    (1024 * F.cross_entropy(logits, torch.zeros(66000, device="cuda").long())).backward()
    return not logits.grad.any()


def ctc_under_autocast():
    log_probs = torch.randn(4, 1, 3, device="cuda").log_softmax(-1).half()
    with torch.autocast("cuda"):
        return F.ctc_loss(log_probs, torch.ones(1, 1, device="cuda").long(), [4], [1])


def returns_fp16(kind):
    with torch.autocast("cuda", torch.bfloat16):
        return kind(4, 4).cuda()(torch.ones(3, 2, 4, device="cuda"))[0].dtype == torch.float16


def gates_are_approximate(kind):
    """A first step on zeros has no products: only its gate functions can be off. Without cuDNN that is by 2e-8."""
    module, x = kind(12, 16).cuda(), torch.zeros(1, 5, 12, device="cuda")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        got = module(x)[0]
    return (got - module.double()(x.double())[0]).abs().max() > 2e-7


def rnnt_of_an_empty_target_is_wrong():
    from torchaudio.functional import rnnt_loss

    arguments = [torch.randn(2, 3, 3, 5), *(torch.tensor(each).int() for each in ([[1, 2]] * 2, [3, 3], [2, 0]))]
    on_gpu = rnnt_loss(*(each.cuda() for each in arguments), blank=0, reduction="none")
    return not torch.allclose(on_gpu.cpu(), rnnt_loss(*arguments, blank=0, reduction="none"), atol=1e-3)


FAULTS = {
    "attention fp16 off strided value typical": attention_keeps_the_first_strides,
    "attention fp16 off forward output empty_rows": attention_attends_to_hidden_keys,
    "attention fp32 off backward value rows_at_1e9": attention_forgets_its_key_count,
    "attention fp32 off forward output rows_at_min": lambda: not attention_wholly_masked_with(-3.4028234e38)[0].any(),
    "cross_entropy fp16 off backward input many_rows": cross_entropy_counts_in_fp16,
    "ctc_loss fp16 fp16 runs - typical": lambda: raises(ctc_under_autocast),
    "gru fp32 bf16 dtype output typical": lambda: returns_fp16(nn.GRU),
    "lstm fp32 bf16 dtype output typical": lambda: returns_fp16(nn.LSTM),
    "gru fp32 off forward output typical": lambda: gates_are_approximate(nn.GRU),
    "lstm fp32 off forward output typical": lambda: gates_are_approximate(nn.LSTM),
    "rnnt_loss fp32 off forward output degenerate": rnnt_of_an_empty_target_is_wrong,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_matrix_agrees_with_plain_pytorch(lab, fault):
    op, dtype, autocast, *symptom = fault.split()
    (cell,) = lab.stock(op, dtype=dtype, autocast=autocast, device="cuda")
    torch.manual_seed(0)
    found = [[check, failure.tensor or "-", failure.profile] for check, failure in cell.failures()]
    assert (symptom in found) == bool(FAULTS[fault]())
    assert not cell.unexpected


def test_liger_rounds_its_gradient_before_the_loss_scale():
    liger = pytest.importorskip("liger_kernel.transformers.functional")
    logits = torch.zeros(66000, 4, device="cuda", dtype=torch.float16, requires_grad=True)
    (16384 * liger.liger_cross_entropy(logits.clone(), torch.zeros(66000, device="cuda").long())).backward()
    assert off_by(logits.grad[0, 1].cpu(), torch.tensor(16384 / 4 / 66000)) > 0.004
