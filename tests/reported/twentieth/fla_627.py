"""fla-org/flash-linear-attention#627: the KDA gate's kernel expects contiguous tensors, and its wrapper did not make
them so.

Chosen: the gate's formula and addressing follow a later version of the kernel; forward only; only g is misread; reads
past its storage give NaN in place of the reported crash. The same change guards causal_conv1d, which is left out.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import relative_error


def reference(g, a_log, dt_bias):
    return -a_log.float().exp()[:, None] * F.softplus(g.float() + dt_bias.float().reshape(g.shape[-2:]))


def _kernel(g, a_log, dt_bias, fixed):
    heads, width = g.shape[-2:]
    assert a_log.shape == (heads,) and dt_bias.shape == (heads * width,)
    if fixed:
        g = g.contiguous()
    stored = min(g.numel(), g.untyped_storage().nbytes() // g.element_size() - g.storage_offset())
    memory = F.pad(g.as_strided((stored,), (1,)).float(), (0, g.numel() - stored), value=torch.nan)
    x = memory.reshape(-1, heads, width) + dt_bias.float().reshape(heads, width)
    softplus = torch.where(x > 20, x, x.clamp(max=20).exp().log1p())
    return (-a_log.float().exp()[:, None] * softplus).reshape(g.shape)


def bad(g, a_log, dt_bias):
    return _kernel(g, a_log, dt_bias, False)


def ok(g, a_log, dt_bias):
    return _kernel(g, a_log, dt_bias, True)


def example():
    torch.manual_seed(0)
    return torch.randn(2, 16, 4, 32), torch.empty(4).uniform_(1, 16).log(), torch.randn(128)


def trigger():
    assert relative_error(ok(*example()), reference(*example())) < 1e-5
    _, a_log, dt_bias = example()
    args = torch.randn(2, 16, 4, 64)[..., :32], a_log, dt_bias
    assert relative_error(ok(*args), reference(*args)) < 1e-5
    assert relative_error(bad(*args), reference(*args)) > 0.1
