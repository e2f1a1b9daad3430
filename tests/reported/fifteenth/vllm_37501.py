"""vllm-project/vllm#37501: the Mamba2 chunk state takes each token's decay as exp of the difference of two prefix sums
of dt * A. A parallel scan rounds each prefix differently, so with a huge |A| the difference can come out positive and
exp overflows.

Chosen: the scan and the chunk state together, for one sequence, with a doubling scan. The real fix clamps the
difference at zero, which is finite but still imprecise; `ok` sums the later steps directly. Both ask for dt >= 0 and
A <= 0, which the model guarantees.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import outputs_agree


def reference(x, b, dt, a, chunk):
    wide = torch.promote_types(x.dtype, torch.float32)
    b = b.to(wide).repeat_interleave(x.shape[1] // b.shape[1], 1)
    states = []
    for xs, bs, ds in zip(x.to(wide).split(chunk), b.split(chunk), dt.to(wide).split(chunk), strict=True):
        later = torch.ones(len(ds), len(ds), dtype=wide).triu(1) @ (ds * a.to(wide))
        states.append(torch.einsum("thp,thn,th->hpn", xs, bs, ds * later.exp()))
    return torch.stack(states)


def _scan(steps):
    reach = 1
    while reach < steps.shape[1]:
        steps = steps + F.pad(steps[:, :-reach], (0, 0, reach, 0))
        reach *= 2
    return steps


def _kernel(x, b, dt, a, chunk, fixed):
    assert x.ndim == b.ndim == 3 and x.numel() > 0 and b.numel() > 0 and len(b) == len(x)
    assert dt.shape == x.shape[:2] and a.shape == (x.shape[1],) and x.shape[1] % b.shape[1] == 0
    assert x.dtype == b.dtype and x.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert chunk > 0 and chunk & (chunk - 1) == 0 and (dt >= 0).all() and (a <= 0).all()

    def chunks(t):
        return torch.cat([t.float(), torch.zeros(-len(t) % chunk, *t.shape[1:])]).unflatten(0, (-1, chunk))

    steps = chunks(dt) * a.float()
    if fixed:
        later = _scan(F.pad(steps[:, 1:], (0, 0, 0, 1)).flip(1)).flip(1)
    else:
        prefix = _scan(steps)
        later = prefix[:, -1:] - prefix
    live = chunks(torch.ones_like(dt)) > 0
    weight = torch.where(live, later.exp() * chunks(dt), 0)
    scaled = chunks(b).repeat_interleave(x.shape[1] // b.shape[1], 2) * weight[..., None]
    return torch.einsum("cthp,cthn->chpn", chunks(x), scaled.to(x.dtype).float())


def bad(x, b, dt, a, chunk):
    return _kernel(x, b, dt, a, chunk, fixed=False)


def ok(x, b, dt, a, chunk):
    return _kernel(x, b, dt, a, chunk, fixed=True)


def example():
    torch.manual_seed(0)
    dt = F.softplus(torch.randn(128, 4) - 4)
    return torch.randn(128, 4, 16), torch.randn(128, 1, 16), dt, -torch.rand(4).exp(), 32


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-3, atol=1e-4)


def trigger():
    assert _right(ok, example())
    x, b, dt, a, _ = example()
    args = x[:101], b[:101], dt[:101], a * 1e10, 64
    assert _right(ok, args)
    assert not _right(bad, args)
    assert not bad(*args).isfinite().all()
