"""sgl-project/sglang#22312: fused_gdn_gating takes the row stride of a and b to be the number of heads, so it reads
the wrong elements when they are the two halves of one projection.

Chosen: only the gating kernel, not the recurrent update; no leading axis of one on the outputs; a read past the
end of the storage raises.
"""

import torch
import torch.nn.functional as F


def reference(a_log, a, b, dt_bias):
    return -a_log.exp() * F.softplus(a.to(a_log.dtype) + dt_bias), b.sigmoid()


def _kernel(a_log, a, b, dt_bias, fixed):
    heads = a.shape[1]
    assert a.dim() == 2 and a.shape == b.shape and a_log.shape == dt_bias.shape == (heads,)
    assert heads == 1 or a.stride(1) == b.stride(1) == 1
    acc = torch.promote_types(a_log.dtype, torch.float32)
    rows_a, rows_b = (t.as_strided(t.shape, (t.stride(0) if fixed else heads, 1)).to(acc) for t in (a, b))
    x = rows_a + dt_bias.to(acc)
    softplus = torch.where(x <= 20, x.exp().log1p(), x)
    return (-a_log.to(acc).exp() * softplus).to(a_log.dtype), rows_b.sigmoid().to(b.dtype)


def bad(a_log, a, b, dt_bias):
    return _kernel(a_log, a, b, dt_bias, False)


def ok(a_log, a, b, dt_bias):
    return _kernel(a_log, a, b, dt_bias, True)


def example():
    a, b = (torch.randn(16, 32, dtype=torch.bfloat16) for _ in range(2))
    return torch.randn(32), a, b, torch.randn(32, dtype=torch.bfloat16)


def _matches(fn, args):
    pairs = zip(fn(*args), reference(*(t.double() for t in args)))
    return all(torch.allclose(got.double(), want, rtol=1e-2) for got, want in pairs)


def trigger():
    torch.manual_seed(0)
    assert _matches(ok, example())
    b, a = torch.randn(16, 96, dtype=torch.bfloat16).split(48, 1)
    args = torch.randn(48), a, b, torch.randn(48, dtype=torch.bfloat16)
    assert _matches(ok, args) and not _matches(bad, args)
