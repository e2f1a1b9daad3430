"""sgl-project/sglang#40362: the gating kernel of the gated delta rule computes beta's sigmoid in fp32 and has an fp32
buffer for it, but rounds it to the input's dtype before the store, so the buffer holds only bf16 precision.

Chosen: no leading axis of one; the softplus has its usual slope and threshold.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(a_log, a, b, dt_bias):
    a, b, dt_bias = (t.to(a_log.dtype) for t in (a, b, dt_bias))
    return -a_log.exp() * torch.nn.functional.softplus(a + dt_bias), b.sigmoid()


def _kernel(a_log, a, b, dt_bias, fixed):
    assert a.ndim == 2 and a.shape == b.shape and a_log.shape == dt_bias.shape == a.shape[1:]
    assert a_log.dtype == torch.float32
    x = a.float() + dt_bias.float()
    g, beta = -a_log.exp() * torch.where(x <= 20, x.exp().log1p(), x), b.float().sigmoid()
    return g, beta if fixed else beta.to(b.dtype).float()


def bad(a_log, a, b, dt_bias):
    return _kernel(a_log, a, b, dt_bias, fixed=False)


def ok(a_log, a, b, dt_bias):
    return _kernel(a_log, a, b, dt_bias, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(32), torch.randn(16, 32).bfloat16(), torch.randn(16, 32).bfloat16(), torch.randn(32).bfloat16()


def trigger():
    args = example()
    assert outputs_agree(reference, ok, args, 1e-5)
    assert not outputs_agree(reference, bad, args, 1e-5)
