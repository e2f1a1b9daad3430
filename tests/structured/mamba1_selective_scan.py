"""Mamba-1's selective_scan_fn with softplus step sizes, a skip term and a SiLU gate, as a parallel scan within each
chunk.
"""

import torch
import torch.nn.functional as F


def reference(u, delta, A, B, C, D, z, delta_bias):
    x, dt = u.float(), F.softplus(delta.float() + delta_bias[:, None])
    decay = torch.exp(torch.einsum("bdl,dn->bdln", dt, A))
    drive = torch.einsum("bdl,bnl,bdl->bdln", dt, B.float(), x)
    h, ys = 0, []
    for t in range(u.shape[2]):
        h = decay[:, :, t] * h + drive[:, :, t]
        ys.append(torch.einsum("bdn,bn->bd", h, C[:, :, t].float()))
    return ((torch.stack(ys, 2) + x * D[:, None]) * F.silu(z.float())).to(u.dtype), h


def ok(u, delta, A, B, C, D, z, delta_bias):
    b, d, length = u.shape
    n = A.shape[1]
    assert delta.shape == z.shape == u.shape and B.shape == C.shape == (b, n, length) and n <= 256
    assert A.shape == (d, n) and D.shape == delta_bias.shape == (d,)
    assert A.dtype == D.dtype == delta_bias.dtype == torch.float32
    assert all(t.dtype == u.dtype and (t.stride(-1) == 1 or length == 1) for t in (u, delta, B, C, z))
    h, out = A.new_zeros(b, d, n, 1), []
    for s in range(0, length, 32):
        x, dt, bc, cc, gate = (t[..., s : s + 32].float() for t in (u, delta, B, C, z))
        dt = dt + delta_bias[:, None]
        dt = torch.where(dt <= 20, dt.clamp(max=20).exp().log1p(), dt)
        mul = torch.exp2(dt[:, :, None] * (A * 1.4426950408889634)[..., None])
        add = (dt * x)[:, :, None] * bc[:, None]
        step = 1
        while step < x.shape[-1]:
            add = torch.cat([add[..., :step], add[..., step:] + mul[..., step:] * add[..., :-step]], -1)
            mul = torch.cat([mul[..., :step], mul[..., step:] * mul[..., :-step]], -1)
            step *= 2
        states = mul * h + add
        h = states[..., -1:]
        y = (states * cc[:, None]).sum(2) + D[:, None] * x
        out.append((y * (gate * torch.sigmoid(gate))).to(u.dtype))
    return torch.cat(out, -1), h[..., 0].contiguous()


def example():
    torch.manual_seed(0)
    return (
        torch.randn(2, 16, 64).bfloat16(),
        (0.5 * torch.rand(2, 16, 64)).bfloat16(),
        -0.5 * torch.rand(16, 8),
        torch.randn(2, 8, 64).bfloat16(),
        torch.randn(2, 8, 64).bfloat16(),
        torch.randn(16),
        torch.randn(2, 16, 64).bfloat16(),
        0.5 * torch.rand(16),
    )
