"""sgl-project/sglang#38975: the packed GDN decode kernel rounded sigmoid(b) to the input's type and back before the
delta-rule update, so a bfloat16 error entered the float32 recurrent state at every token.

Chosen: q, k and v arrive unpacked with equal head counts; q and k are L2-normalised; one state per request, updated in
place. Rests on the report's text alone.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import relative_error

in_place = ("state",)


def _unit(x):
    return x.float() * torch.rsqrt(x.float().square().sum(-1, keepdim=True) + 1e-6)


def reference(q, k, v, a, b, a_log, dt_bias, state):
    decay = torch.exp(-a_log.float().exp() * F.softplus(a.float() + dt_bias.float()))
    h = state.float() * decay[..., None, None]
    delta = (v.float() - torch.einsum("bhvk,bhk->bhv", h, _unit(k))) * b.float().sigmoid()[..., None]
    h = h + torch.einsum("bhv,bhk->bhvk", delta, _unit(k))
    state.copy_(h)
    return torch.einsum("bhvk,bhk->bhv", h, _unit(q) * q.shape[-1] ** -0.5).to(v.dtype)


def _kernel(q, k, v, a, b, a_log, dt_bias, state, fixed):
    assert q.shape == k.shape and state.shape == (*v.shape, k.shape[-1]) and a.shape == b.shape == v.shape[:2]
    query, key = (_unit(q) * q.shape[-1] ** -0.5)[:, :, None], _unit(k)[:, :, None]
    x = a.float() + dt_bias.float()
    gate = -a_log.float().exp() * torch.where(x <= 20, x.exp().log1p(), x)
    beta = b.float().sigmoid()
    if not fixed:
        beta = beta.to(b.dtype).float()
    h = state.float() * gate.exp()[..., None, None]
    h = h + ((v.float() - (h * key).sum(-1)) * beta[..., None])[..., None] * key
    state.copy_(h)
    return (h * query).sum(-1).to(v.dtype)


def bad(q, k, v, a, b, a_log, dt_bias, state):
    return _kernel(q, k, v, a, b, a_log, dt_bias, state, False)


def ok(q, k, v, a, b, a_log, dt_bias, state):
    return _kernel(q, k, v, a, b, a_log, dt_bias, state, True)


def example():
    torch.manual_seed(0)
    q, k, v = (torch.randn(4, 4, 32).bfloat16() for _ in range(3))
    a, b = (torch.randn(4, 4).bfloat16() for _ in range(2))
    return q, k, v, a, b, torch.randn(4), torch.randn(4), torch.randn(4, 4, 32, 32)


def trigger():
    want, good, wrong = example(), example(), example()
    assert relative_error(ok(*good), reference(*want)) < 1e-2
    bad(*wrong)
    assert relative_error(good[-1], want[-1]) < 1e-6
    assert relative_error(wrong[-1], want[-1]) > 1e-4
