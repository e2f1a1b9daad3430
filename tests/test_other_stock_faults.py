"""Faults of stock PyTorch beyond the built-in ops, which KernelBench's problems and torch.nn show.

docs/scores.md lists them.
"""

import copy
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from conformance import verify
from conformance.torch_compat import onednn_has
from conformance.torch_state import borrowed_state

from .plain_kernels import RoundingOnce, randn
from .support import ROOT, checks_of
from .test_stock_faults import off_by


def instance_norm_misreads_its_upstream_gradient():
    x, upstream = randn(8, 1, 1, 64), torch.randn(64, 8).T[:, None, None]
    strided, contiguous = (torch.autograd.grad(F.instance_norm(x), x, g)[0] for g in (upstream, upstream.contiguous()))
    return off_by(strided, contiguous) > 0.1


def test_the_assertion_agrees_with_plain_pytorch_on_instance_norm():
    def norm(x):
        return F.instance_norm(x.unsqueeze(1).unsqueeze(1)).squeeze(1).squeeze(1)

    failed = {failure.check for failure in verify(norm, norm, (randn(8, 64),), stress=False).failures}
    assert failed == ({"strided"} if instance_norm_misreads_its_upstream_gradient() else set())


@pytest.mark.parametrize("norm", [nn.GroupNorm(2, 4), nn.InstanceNorm1d(4, affine=True)], ids=["group", "instance"])
def test_the_assertion_agrees_with_plain_pytorch_on_a_rounded_mean(norm):
    x = (100.2 + 0.5 * torch.randn(8, 4, 32, generator=torch.Generator().manual_seed(0))).bfloat16()

    def gradient(dtype):
        module = copy.deepcopy(norm).to(dtype)
        module(x.to(dtype)).sum().backward()
        return module.weight.grad

    is_wrong = (gradient(torch.bfloat16) - gradient(torch.float32)).abs().max() > 2
    verdict = verify(copy.deepcopy(norm), norm, (x.float(),), dtype="bf16", stress=False)
    assert any(failure.tensor == "weight" for failure in verdict.failures) == is_wrong


def test_a_gradient_that_is_zero_by_construction_accuses_no_sum_in_fp32():
    model = nn.Sequential(nn.ConvTranspose3d(2, 4, 3), nn.BatchNorm3d(4), nn.AdaptiveAvgPool3d(1))

    def example(width=4):
        return (torch.rand(2, 2, 2, width, 4),)

    skip = ["many", "long", "odd", "usual"]
    verdict = verify(RoundingOnce(copy.deepcopy(model)), model, example, dtype="bf16", skip=skip)
    assert "cancel_width (" in str(verdict)
    assert verdict.ok, verdict


def test_batch_norm_is_blamed_only_for_what_plain_pytorch_shows_on_a_slice():
    x, upstream = (1 + torch.randn(2, 8195, 3, 4, 4, generator=torch.Generator().manual_seed(0))).unbind()

    def gradient(x):
        module = nn.BatchNorm2d(3).to(x.dtype)
        module(x).backward(upstream.to(x.dtype))
        return module.weight.grad.double()

    sliced, contiguous = ((gradient(each) - gradient(x.double())).norm() for each in (x.repeat(1, 1, 1, 2)[..., 4:], x))
    verdict = verify(nn.BatchNorm2d(3), nn.BatchNorm2d(3), (randn(2, 3, 4, 4),), skip=["many", "odd", "usual"])
    assert checks_of(verdict) <= ({"strided"} if sliced > 10 * contiguous else set())


def test_the_assertion_agrees_with_plain_pytorch_on_nll_loss_of_images():
    labels = torch.randint(3, (2, 4, 5))
    try:
        F.nll_loss(randn(2, 3, 5, 4).mT, labels).backward()
        expected = set()
    except RuntimeError:
        expected = {"strided"}
    assert checks_of(verify(nn.NLLLoss(), nn.NLLLoss(), (randn(2, 3, 4, 5), labels), stress=False)) == expected


def test_stock_modules_pass_against_copies_of_themselves():
    """In another process, since importing PyTorch's own tests changes its generators and more."""
    names = ["BatchNorm1d", "CTCLoss", "Embedding", "GRU", "KLDivLoss", "MaxPool2d", "TransformerEncoderLayer"]
    command = ["benchmarks.torch_modules", *(f"nn.{name}" for name in names), "--samples=1", "--no-stress"]
    printed = subprocess.check_output([sys.executable, "-m", *command], text=True, cwd=ROOT)
    assert re.search(r"^{'pass': \d+}$", printed, re.MULTILINE), printed


@pytest.mark.thorough
def test_a_transposed_convolution_is_blamed_only_for_sums_that_onednn_makes_worse():
    torch.manual_seed(0)
    module, x = nn.ConvTranspose3d(2, 5, 3), randn(2, 2, 4, 4, 4099)
    upstream = torch.randn_like(module(x))

    def gradients(dtype, onednn):
        own = copy.deepcopy(module).to(dtype)
        with borrowed_state([]), torch.backends.mkldnn.flags(enabled=onednn, allow_tf32=None):  # on one thread
            own(x.to(dtype)).backward(upstream.to(dtype))
        return {name: each.grad for name, each in own.named_parameters()}

    truth, plain, own = gradients(torch.float64, False), gradients(torch.float32, False), gradients(torch.float32, True)
    worse = {
        name for name, expected in truth.items() if (own[name] - expected).norm() > 2 * (plain[name] - expected).norm()
    }
    assert {each.tensor for each in verify(copy.deepcopy(module), module, (x,), stress=False).failures} <= worse


def test_the_search_finds_that_group_norm_without_parameters_rounds_its_mean(lab):
    def gradient(dtype):
        x = torch.tensor([[[100, 100], [100, 100.5]]], dtype=dtype, requires_grad=True)
        return torch.autograd.grad(F.group_norm(x, 1)[0, 0, 0], x)[0].double()

    is_rounded = not torch.allclose(gradient(torch.bfloat16), gradient(torch.float64), atol=0.1)
    (cell,) = lab.stock("group_norm", dtype="bf16+fp32", autocast="off", searches=True)
    assert (cell.failing, cell.unexpected) == (is_rounded, False)


@pytest.mark.skipif(not onednn_has("bf16"), reason="it takes oneDNN's path for bf16")
@pytest.mark.skipif("2.10" <= torch.__version__ < "2.14", reason="these versions have not been tried")
def test_a_bf16_product_misreads_a_single_strided_row_until_2_14():
    torch.manual_seed(0)
    row, weight = torch.randn(1024, 37).bfloat16().T[:1], torch.randn(40, 1024).bfloat16()
    true = row.float() @ weight.float().T
    error = (torch.nn.functional.linear(row, weight) - true).norm() / true.norm()
    assert (error > 0.5) == (torch.__version__ < "2.14")
