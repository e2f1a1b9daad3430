"""SGLang's masked SiLU-and-mul for expert parallelism: only the first masked_m rows of each expert are read and
written.
"""

import torch
import torch.nn.functional as F

in_place = ("out",)


def reference(x, out, masked_m):
    for e, n in enumerate(masked_m.tolist()):
        gate, up = x[e, :n].chunk(2, dim=-1)
        out[e, :n] = F.silu(gate) * up
    return out


def ok(x, out, masked_m):
    experts, rows, width = x.shape
    h = width // 2
    assert width % 2 == 0 and out.shape == (experts, rows, h) and masked_m.shape == (experts,)
    assert x.is_contiguous() and out.is_contiguous() and x.dtype == out.dtype == torch.bfloat16
    live = torch.arange(rows, device=x.device) < masked_m[:, None]
    tile = x[live]
    gate = tile[:, :h].float()
    gate = (gate / (1 + torch.exp(-gate))).to(x.dtype)
    out[live] = gate * tile[:, h:]
    return out


def example():
    torch.manual_seed(0)
    return (
        torch.randn(4, 32, 256).bfloat16(),
        torch.zeros(4, 32, 128, dtype=torch.bfloat16),
        torch.randint(0, 32, (4,), dtype=torch.int32),
    )
