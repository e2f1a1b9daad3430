"""gsplat's quat_scale_to_covar: 3D covariances from wxyz quaternions and scales, with an analytic backward."""

import torch
import torch.nn.functional as F


def _rotation(q):
    w, x, y, z = q.unbind(-1)
    return torch.stack(
        [
            1 - 2 * (y * y + z * z),
            2 * (x * y - w * z),
            2 * (x * z + w * y),
            2 * (x * y + w * z),
            1 - 2 * (x * x + z * z),
            2 * (y * z - w * x),
            2 * (x * z - w * y),
            2 * (y * z + w * x),
            1 - 2 * (x * x + y * y),
        ],
        -1,
    ).reshape(-1, 3, 3)


def reference(quats, scales):
    r = _rotation(F.normalize(quats, dim=-1))
    return torch.einsum("nij,nj,nkj->nik", r, scales**2, r)


class Covar(torch.autograd.Function):
    @staticmethod
    def forward(ctx, quats, scales):
        inv = (quats * quats).sum(-1, keepdim=True).rsqrt().clamp(max=1e12)
        m = _rotation(quats * inv) * scales[:, None]
        ctx.save_for_backward(quats, scales, inv)
        return m @ m.mT

    @staticmethod
    def backward(ctx, grad):
        quats, scales, inv = ctx.saved_tensors
        q = quats * inv
        r = _rotation(q)
        dm = (grad + grad.mT) @ (r * scales[:, None])
        a, b, c, d, e, f, g, h, i = (dm * scales[:, None]).reshape(-1, 9).unbind(-1)
        w, x, y, z = q.unbind(-1)
        dq = 2 * torch.stack(
            [
                x * (h - f) + y * (c - g) + z * (d - b),
                -2 * x * (e + i) + y * (b + d) + z * (c + g) + w * (h - f),
                x * (b + d) - 2 * y * (a + i) + z * (f + h) + w * (c - g),
                x * (c + g) + y * (f + h) - 2 * z * (a + e) + w * (d - b),
            ],
            -1,
        )
        radial = torch.where(inv < 1e12, (dq * q).sum(-1, keepdim=True), 0)
        return (dq - radial * q) * inv, (r * dm).sum(1)


def ok(quats, scales):
    assert quats.dim() == 2 and quats.shape[1] == 4 and scales.shape == (quats.shape[0], 3)
    assert quats.dtype == scales.dtype == torch.float32
    return Covar.apply(quats.contiguous(), scales.contiguous())


def example():
    torch.manual_seed(0)
    return torch.randn(100, 4, requires_grad=True), (torch.rand(100, 3) * 0.1).requires_grad_()
