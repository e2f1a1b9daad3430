"""fla-org/flash-linear-attention#1134: the recurrent KDA kernel pads the head dimension to a power of two and masks
every load but that of the log decay. The extra lanes multiply zero rows of the state, until a large value behind the
tensor overflows the exponential and zero times infinity spreads NaN over the output.

Chosen: no initial state and no normalisation inside the kernel; memory past the end of the storage reads as zero.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(q, k, v, g, beta):
    state, out = q.new_zeros(len(q), q.shape[2], q.shape[3], v.shape[3]), []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, :, None].exp()
        delta = beta[:, t, :, None] * (v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state))
        state = state + k[:, t, :, :, None] * delta[:, :, None]
        out.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state) * q.shape[3] ** -0.5)
    return torch.stack(out, 1)


def _kernel(q, k, v, g, beta, fixed):
    assert q.ndim == v.ndim == 4 and q.shape == k.shape == g.shape and q.shape[:3] == v.shape[:3] == beta.shape
    assert q.numel() > 0 and (g <= 0).all(), "the gates are logarithms of decays"
    dim, g = q.shape[3], g.contiguous()
    lanes = 1 << (dim - 1).bit_length()
    q, k, gate = (torch.nn.functional.pad(a.float(), (0, lanes - dim)) for a in (q, k, g))
    if not fixed:
        room = g.untyped_storage().nbytes() // g.element_size() - g.storage_offset()
        memory = torch.cat([g.as_strided((room,), (1,)).float(), torch.zeros(lanes)])
        gate = memory.unfold(0, lanes, dim)[: beta.numel()].reshape(gate.shape)
    state, out = torch.zeros(len(q), q.shape[2], lanes, v.shape[3]), []
    for t in range(q.shape[1]):
        key = k[:, t, :, :, None]
        state = state * gate[:, t, :, :, None].exp()
        state = state + key * ((v[:, t].float() - (key * state).sum(2)) * beta[:, t, :, None].float())[:, :, None]
        out.append((q[:, t, :, :, None] * dim**-0.5 * state).sum(2))
    return torch.stack(out, 1).to(v.dtype)


def bad(q, k, v, g, beta):
    return _kernel(q, k, v, g, beta, fixed=False)


def ok(q, k, v, g, beta):
    return _kernel(q, k, v, g, beta, fixed=True)


def _inputs(dim):
    torch.manual_seed(0)
    q, k = (torch.nn.functional.normalize(torch.randn(2, 16, 2, dim), dim=-1) for _ in range(2))
    g = torch.nn.functional.logsigmoid(torch.randn(2, 16, 2, dim))
    return q, k, torch.randn(2, 16, 2, dim), g, torch.rand(2, 16, 2)


def example():
    return _inputs(64)


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-4)
    q, k, v, g, beta = _inputs(60)
    args = q, k, v, torch.cat([g.flatten(), torch.full((64,), 1e4)])[: g.numel()].view(g.shape), beta
    assert outputs_agree(reference, ok, args, 1e-4)
    assert not outputs_agree(reference, bad, args, 1e-4)
