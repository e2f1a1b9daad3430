"""linkedin/Liger-Kernel#1283: fused linear cross entropy accumulates its weight gradient with a form of addmm that
autocast does not touch. Under mixed precision without a bias, the logits' gradient is 16-bit while the input is still
fp32, and the call raises.

Chosen: the loss and both gradients are returned, as the real forward computes them; no bias and no ignored targets; the
weight gradient always accumulates in fp32; CPU autocast stands in for CUDA's, and a helper for the addmm with an fp32
result.
"""

import torch
from torch.nn.functional import cross_entropy, one_hot

from tests.reported.comparing import outputs_agree


def reference(x, weight, target):
    dtype = x.dtype
    x, weight = (a.to(torch.promote_types(dtype, torch.float32)) for a in (x, weight))
    logits = (x @ weight.T).to(x.dtype)
    grad = (logits.softmax(1) - one_hot(target, len(weight))) / len(x)
    return cross_entropy(logits, target), (grad @ weight).to(dtype), (grad.T @ x).to(dtype)


def _addmm_fp32(acc, a, b):
    if a.dtype != b.dtype:
        raise RuntimeError(f"addmm was given {a.dtype} and {b.dtype}")
    acc.addmm_(a.float(), b.float())


def _kernel(x, weight, target, fixed):
    assert x.ndim == weight.ndim == 2 and x.shape[1] == weight.shape[1] and x.numel() > 0
    assert x.dtype == weight.dtype and x.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert target.dtype == torch.int64 and target.shape == (len(x),) and ((target >= 0) & (target < len(weight))).all()
    pieces = -(-len(weight) // x.shape[1])
    chunk = 1 << (-(-len(x) // pieces) - 1).bit_length()
    loss, dx, dw = torch.zeros(len(x)), torch.zeros_like(x), torch.zeros(weight.shape)
    for first in range(0, len(x), chunk):
        rows = slice(first, first + chunk)
        logits = x[rows] @ weight.T
        logp = logits.float().log_softmax(1)
        loss[rows] = -logp.gather(1, target[rows, None])[:, 0]
        grad = ((logp.exp() - one_hot(target[rows], len(weight))) / len(x)).to(logits.dtype)
        dx[rows] = grad @ weight
        if grad.dtype == torch.float32:
            dw += grad.T @ x[rows]
        else:
            _addmm_fp32(dw, grad.T, x[rows].to(grad.dtype) if fixed else x[rows])
    return loss.mean(), dx, dw.to(weight.dtype)


def bad(x, weight, target):
    return _kernel(x, weight, target, fixed=False)


def ok(x, weight, target):
    return _kernel(x, weight, target, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(32, 64), 0.1 * torch.randn(200, 64), torch.randint(200, (32,))


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-2, atol=2e-3)


def trigger():
    assert _right(ok, example())
    args = example()
    with torch.autocast("cpu", torch.bfloat16):
        assert _right(ok, args)
        try:
            bad(*args)
        except RuntimeError:
            return
    raise AssertionError("the faulty kernel did not crash")
