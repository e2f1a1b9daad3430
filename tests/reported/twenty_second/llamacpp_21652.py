"""ggml-org/llama.cpp#21652: activations quantised to Q8_1 carry each block's sum in fp16, which the Q4_1 product
multiplies by the weights' minimum. Thirty-two large values of one sign pass 65504, the sum becomes infinite and the
product is no longer finite.

Chosen: the twin keeps the sum in fp32, which the author also tried, because the proposed clamp is finite but wrong;
only the range of the fp16 field is modelled, not its rounding; the activations' scale stays in fp32; one 4-bit code a
byte; the reference quantises the activations too, as the CPU backend does. I saw the CUDA store in the thread's diff,
not the product kernel.
"""

import torch

from tests.reported.comparing import relative_error


def reference(codes, scales, minimums, x):
    weight = codes.float() * scales.float().repeat_interleave(32, 1) + minimums.float().repeat_interleave(32, 1)
    blocks = x.float().unflatten(1, (-1, 32))
    step = blocks.abs().amax(-1, keepdim=True) / 127
    rounded = (blocks / step.masked_fill(step == 0, 1)).round() * step
    return (rounded.flatten(1) @ weight.T).to(x.dtype)


def _kernel(codes, scales, minimums, x, fixed):
    rows, k = codes.shape
    assert k % 32 == 0 and scales.shape == minimums.shape == (rows, k // 32) and x.shape[1] == k
    assert (codes < 16).all() and x.isfinite().all()
    blocks = x.float().unflatten(1, (-1, 32))
    step = blocks.abs().amax(-1) / 127
    quants = (blocks / step.masked_fill(step == 0, 1)[..., None]).round()
    sums = quants.sum(-1) * step
    if not fixed:
        sums = sums.where(sums.half().isfinite(), sums.half().float())
    dots = torch.einsum("nbi,rbi->nrb", quants, codes.float().unflatten(1, (-1, 32)))
    return (dots * step[:, None] * scales.float() + sums[:, None] * minimums.float()).sum(-1).to(x.dtype)


def bad(codes, scales, minimums, x):
    return _kernel(codes, scales, minimums, x, False)


def ok(codes, scales, minimums, x):
    return _kernel(codes, scales, minimums, x, True)


def example():
    torch.manual_seed(0)
    blocks = torch.rand(16, 8, 32) * 2 - 1
    low, step = blocks.amin(-1), (blocks.amax(-1) - blocks.amin(-1)) / 15
    codes = ((blocks - low[..., None]) / step[..., None]).round().flatten(1).to(torch.uint8)
    return codes, step.half(), low.half(), torch.randn(4, 256)


def trigger():
    outliers = example()
    outliers[3][0, :32] += 3000
    for args in (example(), outliers):
        assert relative_error(ok(*args), reference(*args)) < 1e-4
    assert not bad(*outliers)[0].isfinite().any()
