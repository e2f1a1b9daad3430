"""fla-org/flash-linear-attention#1165: the recurrent GDN2 kernel produced NaN for a key width that is not a power of
two. Lanes are padded to the next power of two and the load of the decay gate had no mask, so the spare lanes read what
follows the row. A NaN there multiplies the zero rows of the state and spreads through the sums over keys.

Chosen: forward only, from a zero state, with the gate given as a log decay; reads past the tensor see its real storage,
and zeros past the end of that. Not from the text alone: the recurrence was taken from the kernel's source.
"""

import torch

from tests.reported.comparing import relative_error


def reference(q, k, v, g, erase, write):
    batch, steps, heads, dim = q.shape
    state, outs = torch.zeros(batch, heads, dim, v.shape[-1]), []
    for t in range(steps):
        qt, kt, vt, gt, et, wt = (x[:, t].float() for x in (q, k, v, g, erase, write))
        state = state * gt.exp()[..., None]
        delta = wt * vt - torch.einsum("bhk,bhkv->bhv", et * kt, state)
        state = state + torch.einsum("bhk,bhv->bhkv", kt, delta)
        outs.append(torch.einsum("bhk,bhkv->bhv", qt * dim**-0.5, state))
    return torch.stack(outs, 1).to(v.dtype), state


def _load(x, lanes, masked=True):
    """The first `lanes` elements from the start of each row of a packed tensor, in float32."""
    x = x.detach().contiguous()
    if masked:
        return torch.nn.functional.pad(x.float(), (0, lanes - x.shape[-1]))
    left = x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()
    memory = torch.cat([x.as_strided((min(left, x.numel() + lanes),), (1,)).float(), torch.zeros(lanes)])
    rows = torch.arange(x.numel() // x.shape[-1]).view(*x.shape[:-1], 1)
    return memory[rows * x.shape[-1] + torch.arange(lanes)]


def _recurrent(q, k, v, g, erase, write, fixed):
    batch, steps, heads, dim = q.shape
    assert steps >= 1 and q.shape == k.shape == g.shape == erase.shape
    assert v.shape == write.shape and v.shape[:3] == q.shape[:3]
    lanes = 1 << (dim - 1).bit_length()
    query, key, erase = (_load(x, lanes) for x in (q, k, erase))
    gate = _load(g, lanes, masked=fixed)
    h, out = torch.zeros(batch, heads, lanes, v.shape[3]), torch.empty(v.shape, dtype=v.dtype)
    for t in range(steps):
        h = h * gate[:, t, :, :, None].exp()
        new = write[:, t].float() * v[:, t].float() - (h * (erase[:, t] * key[:, t])[..., None]).sum(-2)
        h = h + key[:, t, :, :, None] * new[..., None, :]
        out[:, t] = (h * (query[:, t, :, :, None] * dim**-0.5)).sum(-2).to(v.dtype)
    return out, h[:, :, :dim].contiguous()


def bad(q, k, v, g, erase, write):
    return _recurrent(q, k, v, g, erase, write, False)


def ok(q, k, v, g, erase, write):
    return _recurrent(q, k, v, g, erase, write, True)


def _inputs(dim, dtype):
    torch.manual_seed(0)
    keys, values = (2, 32, 2, dim), (2, 32, 2, 64)
    q, k = (torch.nn.functional.normalize(torch.randn(keys), dim=-1).to(dtype) for _ in range(2))
    g = torch.nn.functional.logsigmoid(torch.randn(keys))
    return q, k, torch.randn(values).to(dtype), g, torch.rand(keys).to(dtype), torch.rand(values).to(dtype)


def example():
    return _inputs(64, torch.float16)


def trigger():
    assert relative_error(ok(*example()), reference(*example())) < 2e-3
    q, k, v, g, erase, write = _inputs(48, torch.float32)
    g = torch.cat([g.flatten(), torch.full((16,), float("nan"))])[:-16].view(g.shape)
    args = q, k, v, g, erase, write
    assert relative_error(ok(*args), reference(*args)) < 1e-5
    out, state = bad(*args)
    assert out[:, -1].isnan().any() and state.isnan().any()
