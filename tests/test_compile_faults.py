"""torch.compile's own faults, in plain code. It shares the others with eager PyTorch."""

import os

import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.skipif(not os.environ.get("CONFORMANCE_SLOW"), reason="compiles; nox -s libraries runs it")


@pytest.mark.parametrize(
    "norm",
    [lambda x, w: F.layer_norm(x, [32], w), lambda x, w: F.batch_norm(x, None, None, w, training=True)],
    ids=["layer_norm", "batch_norm"],
)
def test_the_mean_saved_for_backward_is_rounded(norm):
    torch.manual_seed(0)
    x, upstream = (100.2 + 0.5 * torch.randn(32, 32)).bfloat16(), torch.randn(32, 32).bfloat16()

    def gradient(function, dtype):
        weight = torch.ones(32, dtype=dtype, requires_grad=True)
        return torch.autograd.grad(function(x.to(dtype), weight), weight, upstream.to(dtype))[0].double()

    got, expected = gradient(torch.compile(norm), torch.bfloat16), gradient(norm, torch.float64)
    assert (got - expected).norm() / expected.norm() > 0.1


def test_lstm_cells_backward_does_not_compile():
    cell, x = torch.nn.LSTMCell(12, 16).bfloat16(), torch.randn(4096, 12).bfloat16().requires_grad_()
    h, c = torch.compile(cell)(x)
    with pytest.raises(RuntimeError, match="conflicting declaration"):
        (h.sum() + c.sum()).backward()
