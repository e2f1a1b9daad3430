"""ROCm/tensorflow-upstream#1008: dropout's backward works out the mask from the output, so a kept input of exactly 0
gets no gradient.

The cause is stated in the follow-up, #1012, which passes the mask to the backward.
"""

import torch

op = "dropout"
cell = {"dtype": "fp32", "autocast": "off"}


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, p, faulty):
        keep = torch.rand(x.shape) >= p
        ctx.scale = 1 / (1 - p) if p < 1 else 0.0
        y = x * keep * ctx.scale
        ctx.save_for_backward(y != 0 if faulty else keep)
        return y

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0] * ctx.scale, None, None


def _kernel(faulty, input, p, training, inplace):
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability must be between 0 and 1, not {p}")
    if not training or p == 0:
        return input
    with torch.autocast("cpu", enabled=False):
        y = _Dropout.apply(input.float(), p, faulty).to(input.dtype)
        return input.copy_(y) if inplace else y


def bad(input, p=0.5, training=True, inplace=False):
    return _kernel(True, input, p, training, inplace)


def ok(input, p=0.5, training=True, inplace=False):
    return _kernel(False, input, p, training, inplace)


def trigger():
    torch.manual_seed(0)
    x = torch.zeros(4096, requires_grad=True)
    grad = lambda f: torch.autograd.grad(f(x, 0.5).sum(), x)[0]
    assert abs(grad(ok).mean() - 1) < 0.1
    assert not grad(bad).any()
