"""linkedin/Liger-Kernel#950: in Llama casting mode, the block-wise RMSNorm backward sums the weight gradient of each
block of rows in the input's dtype before adding it to the fp32 accumulator.

Chosen: the fault, the block of 16 rows and the shapes that select the block-wise kernel are as the source shows them;
the sum within a block is a pairwise tree; there is no offset, and the backward does not work in place.
"""

import torch
import torch.nn.functional as F

BLOCK_ROWS = 16


def reference(x, weight, eps=1e-6):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype) * weight


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps, fixed):
        rstd = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
        ctx.save_for_backward(x, weight, rstd)
        ctx.fixed = fixed
        return (x.float() * rstd).to(x.dtype) * weight

    @staticmethod
    def backward(ctx, dy):
        x, weight, rstd = ctx.saved_tensors
        unit, scaled = x.float() * rstd, (dy * weight).float()
        dx = rstd * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
        terms = (dy * unit.to(x.dtype)).reshape(-1, x.shape[-1])
        rows, cols = terms.shape
        if cols <= 256 and rows >= 32768:
            terms = F.pad(terms.float() if ctx.fixed else terms, (0, 0, 0, -rows % BLOCK_ROWS))
            terms = terms.reshape(-1, BLOCK_ROWS, cols)
            while terms.shape[1] > 1:
                terms = terms[:, 0::2] + terms[:, 1::2]
            terms = terms[:, 0]
        return dx.to(x.dtype), terms.float().sum(0).to(weight.dtype), None, None


def _kernel(x, weight, eps, fixed):
    assert weight.shape == x.shape[-1:] and 0 < x.shape[-1] <= 65536
    return _RMSNorm.apply(x, weight, eps, fixed)


def bad(x, weight, eps=1e-6):
    return _kernel(x, weight, eps, fixed=False)


def ok(x, weight, eps=1e-6):
    return _kernel(x, weight, eps, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(2, 128, 512).bfloat16().requires_grad_(), torch.ones(512).bfloat16().requires_grad_()


def _right(kernel, args, upstream=None):
    wide = [a.detach().double().requires_grad_() for a in args]
    got, want = kernel(*args), reference(*wide)
    upstream = torch.randn_like(got) if upstream is None else upstream
    got = (got, *torch.autograd.grad(got, args, upstream))
    want = (want, *torch.autograd.grad(want, wide, upstream.double()))
    return all((a - b).abs().max() <= 2e-2 * b.abs().max() for a, b in zip(got, want))


def trigger():
    assert _right(ok, example())
    args = tuple(t.bfloat16().requires_grad_() for t in (torch.ones(32768, 4), torch.ones(4)))
    upstream = (torch.tensor([512.0, 1, -512, 1]).repeat(8192)[:, None] * torch.tensor([1, -1, 2, -2])).bfloat16()
    assert _right(ok, args, upstream)
    assert not _right(bad, args, upstream)
