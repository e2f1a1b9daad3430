"""fla-org/flash-linear-attention#624: with more value heads than key heads, Kimi delta attention repeats q and k for
each value head but not the decay g or beta. The kernel addresses those two with the larger head count, reads other
tokens' entries, and then runs off their ends.

Chosen: the layer's head expansion together with a token-by-token kernel (the fault lies in the former), q and k already
normalised, and NaN for memory past a buffer.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import outputs_agree


def _delta_rule(q, k, v, g, beta):
    state, out = q.new_zeros(len(q), q.shape[2], q.shape[3], v.shape[3]), []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, :, None].exp()
        miss = v[:, t] - (k[:, t, :, :, None] * state).sum(2)
        state = state + (beta[:, t, :, None] * k[:, t])[..., None] * miss[:, :, None]
        out.append((q[:, t, :, :, None] * state).sum(2))
    return torch.stack(out, 1) * q.shape[3] ** -0.5


def reference(q, k, v, g, beta):
    wide, group = torch.promote_types(v.dtype, torch.float32), v.shape[2] // q.shape[2]
    q, k, g, beta = (t.to(wide).repeat_interleave(group, 2) for t in (q, k, g, beta))
    return _delta_rule(q, k, v.to(wide), g, beta).to(v.dtype)


def _read_as(t, shape):
    return F.pad(t.float().flatten(), (0, shape.numel() - t.numel()), value=torch.nan).view(shape)


def _kernel(q, k, v, g, beta, fixed):
    assert q.ndim == v.ndim == 4 and q.shape == k.shape == g.shape and beta.shape == q.shape[:3]
    assert q.numel() > 0 and v.numel() > 0 and v.shape[:2] == q.shape[:2] and v.shape[2] % q.shape[2] == 0
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert q.shape[3] <= 256
    source = torch.arange(v.shape[2]) // (v.shape[2] // q.shape[2])
    q, k = q[:, :, source].float(), k[:, :, source].float()
    if fixed:
        g, beta = g[:, :, source], beta[:, :, source]
    return _delta_rule(q, k, v.float(), _read_as(g, q.shape), _read_as(beta, q.shape[:3])).to(v.dtype)


def bad(q, k, v, g, beta):
    return _kernel(q, k, v, g, beta, fixed=False)


def ok(q, k, v, g, beta):
    return _kernel(q, k, v, g, beta, fixed=True)


def example():
    torch.manual_seed(0)
    shape = 2, 64, 2, 32
    q, k = (F.normalize(torch.randn(shape), dim=-1).bfloat16() for _ in range(2))
    return q, k, torch.randn(shape).bfloat16(), F.logsigmoid(torch.randn(shape)), torch.rand(shape[:3]).bfloat16()


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-2, atol=2e-3)


def trigger():
    assert _right(ok, example())
    q, k, _, g, beta = example()
    args = q, k, torch.randn(2, 64, 4, 32).bfloat16(), g, beta
    assert _right(ok, args)
    assert not _right(bad, args)
