"""vllm-project/vllm#24833: the fused SiLU, multiply and NVFP4 quantisation kernel built its sigmoid from a tanh in
16-bit arithmetic, which cost accuracy. The fix computes the usual exponential form in float32.

Chosen: every step of the faulty form rounds to the input's type, with an otherwise exact tanh; the scales are not
swizzled; the report names no input, so gates well below zero are used. Rests on the report's text alone.
"""

import torch

E2M1 = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])


def _pack(x):
    """Round to E2M1, ties to even, and put two codes in each byte."""
    edges, size = (E2M1[1:] + E2M1[:-1]) / 2, x.abs().contiguous()
    down, up = torch.bucketize(size, edges), torch.bucketize(size, edges, right=True)
    codes = torch.where(down % 2 == 0, down, up) + 8 * (x < 0)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def _unpack(packed):
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()
    return torch.cat([E2M1, -E2M1])[codes]


def _quantise(y, global_scale):
    groups = y.float().unflatten(-1, (-1, 16))
    scales = (groups.abs().amax(-1) / 6 * global_scale).clamp(max=448).to(torch.float8_e4m3fn)
    step = scales.float()[..., None] / global_scale
    return _pack(torch.where(step == 0, 0.0, groups / step).flatten(-2)), scales


def reference(x, global_scale):
    gate, up = x.float().chunk(2, -1)
    return _quantise((torch.nn.functional.silu(gate) * up).to(x.dtype), global_scale)


def _kernel(x, global_scale, fixed):
    assert x.dim() == 2 and x.shape[1] % 32 == 0 and x.dtype in (torch.float16, torch.bfloat16)
    gate, up = x.chunk(2, -1)
    if fixed:
        y = (gate.float() / (1 + torch.exp(-gate.float())) * up.float()).to(x.dtype)
    else:
        sigmoid = (torch.tanh(gate * 0.5).float() * 0.5 + 0.5).to(x.dtype)  # one fused multiply-add
        y = gate * sigmoid * up
    return _quantise(y, global_scale)


def bad(x, global_scale):
    return _kernel(x, global_scale, False)


def ok(x, global_scale):
    return _kernel(x, global_scale, True)


def _with_scale(x):
    gate, up = x.float().chunk(2, -1)
    return x, 448 * 6 / (torch.nn.functional.silu(gate) * up).abs().max()


def example():
    torch.manual_seed(0)
    return _with_scale(torch.randn(128, 128).bfloat16())


def _distance(got, want):
    """Relative distance between two quantised results, once both are dequantised."""
    got, want = (_unpack(codes) * scales.float().repeat_interleave(16, -1) for codes, scales in (got, want))
    return ((got - want).norm() / want.norm()).item()


def trigger():
    assert _distance(ok(*example()), reference(*example())) < 1e-2
    x = example()[0]
    x[:, :64] -= 7
    args = _with_scale(x)
    assert _distance(ok(*args), reference(*args)) < 1e-2
    assert _distance(bad(*args), reference(*args)) > 0.2
