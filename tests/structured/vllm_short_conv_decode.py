"""One decode step of LFM2's gated short convolution, as vLLM runs it. Each request shifts its own slot of the state
cache in place, and padding requests (slot -1) give zeros.
"""

import torch

in_place = ("conv_state",)


def reference(bcx, conv_state, weight, slots):
    b, c, x = bcx.chunk(3, -1)
    live = slots >= 0
    window = torch.cat([conv_state[slots[live]], (b * x)[live, :, None].to(conv_state.dtype)], -1)
    conv_state[slots[live]] = window[..., 1:]
    out = torch.zeros_like(x)
    out[live] = (c[live].float() * (window.float() * weight.float()).sum(-1)).to(x.dtype)
    return out


def ok(bcx, conv_state, weight, slots):
    dim, width = weight.shape
    assert 2 <= width <= 4, "only widths between 2 and 4 are supported"
    assert bcx.shape == (len(slots), 3 * dim) and conv_state.shape[1:] == (dim, width - 1)
    out = bcx.new_zeros(len(slots), dim)
    for i, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        state = conv_state[slot]
        new = (bcx[i, :dim] * bcx[i, 2 * dim :]).to(state.dtype)
        acc = new.float() * weight[:, -1].float()
        for j in range(width - 1):
            acc = acc + state[:, j].float() * weight[:, j].float()
            state[:, j] = state[:, j + 1] if j < width - 2 else new
        out[i] = acc * bcx[i, dim : 2 * dim].float()
    return out


def example():
    torch.manual_seed(0)
    batch, dim, width = 6, 192, 3
    slots = torch.randperm(16)[:batch].int()
    slots[-1] = -1
    bcx, state = torch.randn(batch, 3 * dim).bfloat16(), torch.randn(16, dim, width - 1).bfloat16()
    return bcx, state, torch.randn(dim, width).bfloat16(), slots
