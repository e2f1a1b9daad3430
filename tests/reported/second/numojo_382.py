"""Mojo-Numerics-and-Algorithms-group/NuMojo#382: matmul loads 16 consecutive elements of A where it should broadcast
one, so outputs of 16 columns or more are wrong.

Chosen: the matmul is that of linear; reads past the end of A give zeros; columns after the last whole vector are
computed one at a time and are right.
"""

import torch
import torch.nn.functional as F

op = "linear"
cell = {"dtype": "fp32", "autocast": "off"}


def _kernel(faulty, input, weight, bias):
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
    with torch.autocast("cpu", enabled=False):
        x, w = input.float(), weight.float()
        y = F.linear(x, w)
        whole = len(w) // 16 * 16
        if faulty and whole and w.dim() == 2:
            memory = F.pad(x.flatten(), (0, 15))
            lanes = [F.linear(memory[i : i + x.numel()].view(x.shape), w[i:whole:16]) for i in range(16)]
            y = torch.cat([torch.stack(lanes, -1).flatten(-2), y[..., whole:]], -1)
        return (y if bias is None else y + bias.float()).to(dtype)


def bad(input, weight, bias=None):
    return _kernel(True, input, weight, bias)


def ok(input, weight, bias=None):
    return _kernel(False, input, weight, bias)


def trigger():
    torch.manual_seed(0)
    for columns, wrong in (15, False), (16, True), (20, True):
        x, w = torch.randn(5, 12), torch.randn(columns, 12)
        assert torch.allclose(ok(x, w), x @ w.T, atol=1e-5)
        assert torch.allclose(bad(x, w), x @ w.T, atol=1e-5) != wrong
