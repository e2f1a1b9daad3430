"""ROCm/aiter#3451: the fused indexer kernel of DeepSeek-V3.2 rounded the keys' FP8 scale up to a power of two when
asked to, but not the queries', so the quantised queries and the weights that absorb their scale differed from the
unfused path. The fix rounds that scale as well.

Chosen: only the query half of the kernel, with the NeoX pairing and the e4m3fn format; the report's second fault, norm
parameters narrowed to bfloat16 in the key half, is left out; the example asks for the scale format that the model uses.
"""

import torch

from tests.reported.comparing import relative_error

HEAD, ROPE, FP8_MAX = 128, 64, 448.0


def reference(q, weights, positions, cos, sin, weights_scale, use_ue8m0=True):
    c, s = cos[positions, None].float(), sin[positions, None].float()
    first, second, rest = q.float().split([ROPE // 2, ROPE // 2, HEAD - ROPE], -1)
    rotated = torch.cat([first * c - second * s, second * c + first * s, rest], -1).to(q.dtype).float()
    scale = rotated.abs().amax(-1).clamp_min(1e-10) * (1 / FP8_MAX)
    if use_ue8m0:
        scale = scale.log2().ceil().exp2()
    codes = (rotated * (1 / scale[..., None])).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return codes, weights.float() * scale * weights_scale


def _kernel(q, weights, positions, cos, sin, weights_scale, use_ue8m0, fixed):
    assert q.dim() == 3 and q.shape[2] == HEAD and weights.shape == q.shape[:2]
    assert cos.shape == sin.shape and cos.shape[1] == ROPE // 2 and positions.shape == q.shape[:1]
    lane, half, values = torch.arange(ROPE), ROPE // 2, q.float()
    c, s = (t[positions][:, None, lane % half].float() for t in (cos, sin))
    pair = values[..., (lane + half) % ROPE] * torch.where(lane < half, -1.0, 1.0)
    values = torch.cat([(values[..., :ROPE] * c + pair * s).to(q.dtype).float(), values[..., ROPE:]], -1)
    top = values.abs().amax(-1).clamp_min(1e-10)
    scale = top * (1 / FP8_MAX) if fixed else top / FP8_MAX
    if fixed and use_ue8m0:
        scale = scale.log2().ceil().exp2()
    codes = (values * (1 / scale[..., None])).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return codes, weights.float() * scale * weights_scale


def bad(q, weights, positions, cos, sin, weights_scale, use_ue8m0=True):
    return _kernel(q, weights, positions, cos, sin, weights_scale, use_ue8m0, False)


def ok(q, weights, positions, cos, sin, weights_scale, use_ue8m0=True):
    return _kernel(q, weights, positions, cos, sin, weights_scale, use_ue8m0, True)


def example():
    torch.manual_seed(0)
    angle = torch.arange(64)[:, None] * 10000.0 ** (-torch.arange(32) / 32)
    q, weights = torch.randn(8, 4, HEAD).bfloat16(), torch.randn(8, 4).bfloat16()
    return q, weights, torch.randint(64, (8,)), angle.cos().bfloat16(), angle.sin().bfloat16(), 0.05


kwargs = {"use_ue8m0": True}


def trigger():
    args = example()
    assert relative_error(ok(*args), reference(*args)) < 1e-6
    assert relative_error(bad(*args), reference(*args)) > 0.2
