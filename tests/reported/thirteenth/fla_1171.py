"""fla-org/flash-linear-attention#1171: the recurrent gated delta rule loads its key and value gates over tiles rounded
up to a power of two, without the mask that q, k and v have. The spare lanes read past the gates, and a NaN or infinity
there spreads through the state.

Chosen: only the key gate; q and k are normalised in the kernel; the state starts at zero; the load runs on into the
gate's storage, and reads zero where that ends.
"""

import torch
from torch.nn.functional import normalize, pad

from tests.reported.comparing import outputs_agree


def reference(q, k, v, gk, beta):
    dtype = v.dtype
    q, k, v, gk, beta = (a.to(torch.promote_types(dtype, torch.float32)) for a in (q, k, v, gk, beta))
    q, k = normalize(q, dim=-1) * q.shape[-1] ** -0.5, normalize(k, dim=-1)
    state, out = q.new_zeros(len(q), *q.shape[2:], v.shape[-1]), []
    for t in range(q.shape[1]):
        state = state * gk[:, t, :, :, None].exp()
        change = beta[:, t, :, None] * (v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state))
        state = state + k[:, t, :, :, None] * change[:, :, None]
        out.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    return torch.stack(out, 1).to(dtype), state


def _kernel(q, k, v, gk, beta, fixed):
    assert q.ndim == v.ndim == 4 and q.shape == k.shape == gk.shape and q.shape[:3] == v.shape[:3] == beta.shape
    assert q.numel() > 0 and q.dtype == k.dtype == v.dtype and v.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert (gk <= 0).all() and ((beta >= 0) & (beta <= 2)).all()
    dim, gk = q.shape[-1], gk.contiguous()
    spare = (1 << (dim - 1).bit_length()) - dim
    reach = gk.untyped_storage().nbytes() // gk.element_size() - gk.storage_offset()
    memory = pad(gk.as_strided((reach,), (1,)), (0, spare))
    gates = pad(gk, (0, spare)) if fixed else memory.as_strided((*q.shape[:3], dim + spare), gk.stride())
    q, k = (pad(normalize(a.float(), dim=-1), (0, spare))[..., None] for a in (q, k))
    state, out = torch.zeros(len(q), q.shape[2], dim + spare, v.shape[-1]), []
    for t in range(q.shape[1]):
        state = state * gates[:, t, :, :, None].float().exp()
        change = beta[:, t, :, None].float() * (v[:, t].float() - (state * k[:, t]).sum(2))
        state = state + k[:, t] * change[:, :, None]
        out.append((state * q[:, t]).sum(2) * dim**-0.5)
    return torch.stack(out, 1).to(v.dtype), state[:, :, :dim].contiguous()


def _inputs(dim):
    q, k, v, g = (torch.randn(2, 24, 2, dim) for _ in range(4))
    return q, k, v, g.sigmoid().log(), torch.rand(2, 24, 2)


def bad(q, k, v, gk, beta):
    return _kernel(q, k, v, gk, beta, fixed=False)


def ok(q, k, v, gk, beta):
    return _kernel(q, k, v, gk, beta, fixed=True)


def example():
    torch.manual_seed(0)
    return _inputs(64)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-4)


def trigger():
    assert _right(ok, example())
    q, k, v, gk, beta = _inputs(48)
    memory = pad(gk.flatten(), (0, 16), value=torch.nan)
    args = q, k, v, memory[:-16].view_as(gk), beta
    assert _right(ok, args)
    assert not _right(bad, args)
