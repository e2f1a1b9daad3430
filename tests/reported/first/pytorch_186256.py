"""pytorch/pytorch#186256: batch norm's double backward treats the saved mean and invstd as constants, so training-
mode derivatives are wrong from the third order on.

`bad` keeps the statistics' dependence on the input to second order only, which has the same onset but other wrong
values. I chose fp32.
"""

import torch
import torch.nn.functional as F

from tests.reported import as_batch_norm

op = "batch_norm"
cell = {"dtype": "fp32", "autocast": "off"}


def kernel(faulty, input, running_mean, running_var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5):
    with torch.autocast("cpu", enabled=False):
        x, m, v, w, b = (None if t is None else t.float() for t in (input, running_mean, running_var, weight, bias))
        out = F.batch_norm(x.unsqueeze(-1).flatten(2).contiguous(), m, v, w, b, training, momentum, eps)
        if not training:
            return out.reshape(x.shape).to(input.dtype)
        for old, new in ((running_mean, m), (running_var, v)):
            if old is not new:
                old.copy_(new)
        dims, shape = (0, *range(2, x.dim())), (-1,) + (1,) * (x.dim() - 2)
        centred = x - x.mean(dims, keepdim=True)
        var = centred.square().mean(dims, keepdim=True) + eps
        invstd = var.rsqrt()
        if faulty:
            step = (var - var.detach()) / var.detach()
            invstd = invstd.detach() * (1 - step / 2 + 3 * step.square() / 8)
        out = centred * invstd * (1 if w is None else w.view(shape))
        return (out if b is None else out + b.view(shape)).to(input.dtype)


def ok(input, running_mean, running_var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5):
    return kernel(False, input, running_mean, running_var, weight, bias, training, momentum, eps)


def bad(input, running_mean, running_var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5):
    return kernel(True, input, running_mean, running_var, weight, bias, training, momentum, eps)


def trigger():
    torch.manual_seed(0)
    x, v, w = torch.randn(3, 4, 3)

    def orders(f):
        t = torch.zeros((), requires_grad=True)
        found = [(f(x + t * v, None, None, training=True) * w).sum()]
        for _ in range(3):
            found += torch.autograd.grad(found[-1], t, create_graph=True)
        return torch.stack(found).double()

    want = orders(lambda z, *_, **__: (z.double() - z.double().mean(0)) / (z.double().var(0, False) + 1e-5).sqrt())
    assert torch.allclose(orders(ok), want, rtol=1e-3, atol=1e-3)
    assert torch.isclose(orders(bad), want, rtol=1e-3, atol=1e-3).tolist() == [True, True, True, False]


Bad, Ok = as_batch_norm(bad), as_batch_norm(ok)
