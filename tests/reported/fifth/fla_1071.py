"""fla-org/flash-linear-attention#1071: the fused gated norm and linear layer recomputes the linear layer's input in
its backward but leaves out the gate, so the gradient of the linear weight is wrong.

Chosen: the RMS variant with a swish gate, without biases or a residual; the gated value stays in fp32.
"""

import torch
import torch.nn.functional as F

EPS = 1e-5


def reference(x, gate, norm_weight, linear_weight):
    normed = x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt()
    return F.linear(normed * norm_weight * F.silu(gate), linear_weight)


class _NormGateLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate, norm_weight, linear_weight, fixed):
        assert x.dtype == gate.dtype == norm_weight.dtype == linear_weight.dtype
        assert x.dtype in (torch.float16, torch.bfloat16, torch.float32)
        assert gate.shape == x.shape and norm_weight.shape == linear_weight.shape[1:] == x.shape[-1:]
        assert 0 < x.shape[-1] * x.element_size() <= 65536, "a row has to fit in one block"
        rstd = (x.float().square().mean(-1, keepdim=True) + EPS).rsqrt()
        ctx.save_for_backward(x, gate, norm_weight, linear_weight, rstd)
        ctx.fixed = fixed
        y = x.float() * rstd * norm_weight.float() * F.silu(gate.float())
        return F.linear(y, linear_weight.float()).to(x.dtype)

    @staticmethod
    def backward(ctx, dout):
        x, gate, norm_weight, linear_weight, rstd = (t.float() for t in ctx.saved_tensors)
        normed, sigmoid = x * rstd, gate.sigmoid()
        y, swish = normed * norm_weight, gate * sigmoid
        recomputed = y * swish if ctx.fixed else y
        dlinear = torch.einsum("...o,...i->oi", dout.float(), recomputed)
        dy = dout.float() @ linear_weight
        dgate = dy * y * (sigmoid + swish * (1 - sigmoid))
        dy = dy * swish
        dnormed = dy * norm_weight
        dx = (dnormed - normed * (dnormed * normed).mean(-1, keepdim=True)) * rstd
        dnorm = (dy * normed).reshape(-1, x.shape[-1]).sum(0)
        return *(g.to(dout.dtype) for g in (dx, dgate, dnorm, dlinear)), None


def bad(x, gate, norm_weight, linear_weight):
    return _NormGateLinear.apply(x, gate, norm_weight, linear_weight, False)


def ok(x, gate, norm_weight, linear_weight):
    return _NormGateLinear.apply(x, gate, norm_weight, linear_weight, True)


def example():
    shapes = (2, 32, 128), (2, 32, 128), (128,), (64, 128)
    return tuple(torch.randn(shape, requires_grad=True) for shape in shapes)


def trigger():
    def matches(kernel, args):
        wide = [a.detach().double().requires_grad_() for a in args]
        out, want = kernel(*args), reference(*wide)
        dout = torch.randn_like(out)
        got = out, *torch.autograd.grad(out, args, dout)
        want = want, *torch.autograd.grad(want, wide, dout.double())
        return [torch.allclose(g.double(), w, rtol=1e-4, atol=1e-3) for g, w in zip(got, want)]

    torch.manual_seed(0)
    assert all(matches(ok, example()))
    assert matches(bad, example()) == [True, True, True, True, False]
