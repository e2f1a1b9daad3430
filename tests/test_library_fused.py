"""The known issues of PyTorch's grouped_mm and chunked linear_cross_entropy, shown without the suite."""

import pytest
import torch
import torch.nn.functional as F

from .test_library_faults import off_by

pytestmark = pytest.mark.skipif(not hasattr(torch.nn, "LinearCrossEntropyOptions"), reason="this torch is too old")


def grouped(out_features, dtype=torch.float32):
    weight = torch.ones(2, out_features, 8, requires_grad=True)
    return F.grouped_mm(torch.ones(5, 8, dtype=dtype), weight.mT, offs=torch.tensor([2, 5], dtype=torch.int32))


@pytest.mark.parametrize("upstream", [torch.ones(5, 3), torch.ones(8, 5).T, torch.ones(5, 16)[:, ::2]])
def test_grouped_mm_refuses_in_backward_what_forward_accepted(upstream):
    output = grouped(upstream.shape[1])
    with pytest.raises(RuntimeError, match="strides"):
        output.backward(upstream)


def test_grouped_mm_has_no_autocast_rule():
    with torch.autocast("cpu", torch.bfloat16), pytest.raises(RuntimeError, match="same dtype"):
        grouped(8, torch.bfloat16)


def weight_gradients(x, weight, scale=1):
    """The chunked one, and the true one."""
    target, weight = torch.arange(len(x)), weight.requires_grad_()
    got = F.linear_cross_entropy(x, weight, target, options=torch.nn.LinearCrossEntropyOptions())
    expected = F.cross_entropy(x.double() @ weight.double().T, target)
    return (torch.autograd.grad(scale * loss, weight)[0] for loss in (got, expected))


def test_linear_cross_entropy_underflows_before_the_loss_scale():
    got, expected = weight_gradients(torch.full((2, 2), 0.001).half(), torch.zeros(70000, 2).half(), scale=4096)
    assert expected[2:].all()
    assert not got[2:].any()


def test_linear_cross_entropy_rounds_the_gradient_of_an_fp32_weight():
    got, expected = weight_gradients(
        torch.linspace(-1, 1, 32).view(4, 8).bfloat16(), torch.linspace(-1, 1, 48).view(6, 8)
    )
    assert got.equal(got.bfloat16().float())
    assert off_by(got, expected) > 1e-4


def test_linear_cross_entropy_underflows_the_inputs_gradient_too():
    x, weight = torch.zeros(66000, 2).half().requires_grad_(), torch.tensor([[0.001, 0], [-0.001, 0]]).half()
    target = torch.zeros(len(x), dtype=torch.long)
    (4096 * F.linear_cross_entropy(x, weight, target, options=torch.nn.LinearCrossEntropyOptions())).backward()
    assert not x.grad.any()  # 4096 × 0.001 / 66000 is a normal number in fp16


def test_linear_cross_entropy_sums_its_chunks_in_bf16():
    torch.manual_seed(0)
    x, weight = torch.randn(1024, 2).bfloat16(), torch.randn(1024, 2).bfloat16()
    loss = F.linear_cross_entropy(x, weight, torch.arange(1024), options=torch.nn.LinearCrossEntropyOptions())
    assert off_by(loss, F.cross_entropy(x.double() @ weight.double().T, torch.arange(1024))) > 0.02
    assert off_by(*weight_gradients(x, weight)) > 0.02 > 2 * off_by(*weight_gradients(x[:16], weight))


@pytest.mark.filterwarnings("ignore:linear_cross_entropy")
def test_smoothed_linear_cross_entropy_overflows_fp16():
    tensors = torch.zeros(512, 2).half(), torch.zeros(200, 2).half(), torch.zeros(512).long()
    assert F.linear_cross_entropy(*tensors, label_smoothing=0.1, options=torch.nn.LinearCrossEntropyOptions()).isinf()
