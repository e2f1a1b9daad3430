"""sgl-project/sglang#38622: the Triton causal_conv1d_update takes every state to be width - 1 long, so with a longer
one it convolves with the oldest entries rather than the newest.

Chosen: from the text of the report and of its fix (#38623); the first of its three faults, so there is no circular
state and the width is checked in both versions; the faulty kernel also updates only the entries that it read.
"""

import torch
import torch.nn.functional as F

in_place = ("conv_state",)


def reference(x, conv_state, weight, bias, activation="silu"):
    history = torch.cat([conv_state, x], -1)
    out = F.conv1d(history, weight[:, None], bias, groups=x.shape[1])[..., -x.shape[2] :]
    conv_state.copy_(history[..., -conv_state.shape[2] :])
    return F.silu(out) if activation else out


def _kernel(x, conv_state, weight, bias, activation, fixed):
    width, steps = weight.shape[1], x.shape[2]
    assert 2 <= width <= 4 and conv_state.shape[2] >= width - 1 and steps > 0 and activation in (None, "silu", "swish")
    assert conv_state.shape[:2] == x.shape[:2] and weight.shape[:1] == bias.shape == x.shape[1:2]
    kept = conv_state.shape[2] if fixed else width - 1
    line = torch.cat([conv_state[..., :kept].float(), x.float()], -1)
    acc = bias.float()[:, None]
    for tap in range(width):
        start = kept - (width - 1) + tap
        acc = acc + line[..., start : start + steps] * weight[:, tap, None].float()
    conv_state[..., :kept] = line[..., steps:]
    return (acc * acc.sigmoid() if activation else acc).to(x.dtype)


def bad(x, conv_state, weight, bias, activation="silu"):
    return _kernel(x, conv_state, weight, bias, activation, fixed=False)


def ok(x, conv_state, weight, bias, activation="silu"):
    return _kernel(x, conv_state, weight, bias, activation, fixed=True)


def example():
    torch.manual_seed(0)
    return tuple(torch.randn(shape).bfloat16() for shape in ((2, 64, 1), (2, 64, 3), (64, 4), (64,)))


def _right(kernel, args):
    wide = [a.double() for a in args]
    pairs = (kernel(*args), reference(*wide)), (args[1], wide[1])
    return all(torch.allclose(a.double(), b, rtol=1e-2, atol=1e-2) for a, b in pairs)


def trigger():
    def longer():
        x, _, weight, bias = example()
        return x, torch.randn(2, 64, 6).bfloat16(), weight, bias

    assert _right(ok, example())
    assert _right(ok, longer())
    assert not _right(bad, longer())
