"""ml-explore/mlx#3934: the Metal NVFP4 quantiser splits each SIMD group of 32 threads into two groups of 16, but chose
the half by the thread's place in the whole grid. Every SIMD group after the first thus gave both halves one shared
maximum. The fix chooses by the lane.

Chosen: a one-dimensional grid; two codes to a byte; the scales come back as float8, not as their bits.
"""

import torch

GROUP, SIMD = 16, 32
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


def reference(w):
    groups = w.float().unflatten(-1, (-1, GROUP))
    scales = (groups.abs().amax(-1) / 6).clamp(max=448).to(torch.float8_e4m3fn)
    step = scales.float()[..., None]
    return _pack(torch.where(step == 0, 0.0, groups / step).flatten(-2)), scales


def _kernel(w, fixed):
    assert w.dim() >= 2 and w.shape[-1] % GROUP == 0 and w.is_floating_point()
    values = torch.nn.functional.pad(w.float().flatten(), (0, -w.numel() % SIMD)).view(-1, SIMD)
    thread = torch.arange(values.numel()).view(-1, SIMD)
    low = (thread % SIMD if fixed else thread) < GROUP
    left, right = (torch.where(side, values.abs(), 0.0).amax(1, keepdim=True) for side in (low, ~low))
    step = (torch.where(low, left, right) / 6).clamp(max=448).to(torch.float8_e4m3fn).float()
    scaled = torch.where(step == 0, 0.0, values / step)
    scaled, step = (t.flatten()[: w.numel()].view(w.shape) for t in (scaled, step))
    return _pack(scaled), step[..., ::GROUP].contiguous().to(torch.float8_e4m3fn)


def bad(w):
    return _kernel(w, False)


def ok(w):
    return _kernel(w, True)


def example():
    torch.manual_seed(0)
    return (torch.randn(32, 128).bfloat16(),)


def _values(result):
    return _unpack(result[0]) * result[1].float().repeat_interleave(GROUP, -1)


def trigger():
    assert torch.equal(_values(ok(*example())), _values(reference(*example())))
    w = torch.tensor([6 / 512, 6.0]).repeat(8)[:, None].repeat(1, GROUP).bfloat16()
    assert torch.equal(_values(ok(w)), _values(reference(w))) and torch.equal(_values(ok(w)), w.float())
    assert (_values(bad(w))[2::2] == 0).all()
