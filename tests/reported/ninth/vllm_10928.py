"""vllm-project/vllm#10928: causal_conv1d has a special branch for a final state that lies across its last two chunks.
That branch stores the state without checking that the caller gave a buffer for it, so a call without one, at a length
just past a whole number of chunks, writes through a null pointer.

Chosen: dense batches with SiLU; a state buffer, when given, also supplies the initial state; chunks of 128 threads
with 16 bytes each; the null write is a TypeError.
"""

import torch
from torch.nn.functional import conv1d, silu

THREADS = 128
in_place = ("conv_states",)


def reference(x, weight, bias, conv_states=None):
    kept = weight.shape[1] - 1
    line = torch.cat([x.new_zeros(*x.shape[:2], kept) if conv_states is None else conv_states, x], 2)
    if conv_states is not None:
        conv_states.copy_(line[..., -kept:])
    return silu(conv1d(line, weight[:, None], bias, groups=len(weight)))


def _kernel(x, weight, bias, conv_states, fixed):
    assert x.ndim == 3 and weight.ndim == 2 and bias.shape == (len(weight),) == (x.shape[1],) and x.numel() > 0
    length, kept = x.shape[2], weight.shape[1] - 1
    assert 1 <= kept <= 3, "widths 2 to 4"
    assert conv_states is None or (conv_states.shape == (*x.shape[:2], kept) and conv_states.dtype == x.dtype)
    line = torch.cat([x.new_zeros(*x.shape[:2], kept) if conv_states is None else conv_states, x], 2)
    out = bias.float()[:, None]
    for tap in range(kept + 1):
        out = out + line[..., tap : tap + length].float() * weight[:, tap, None].float()
    chunk = THREADS * 16 // x.element_size()
    last = (length - 1) // chunk * chunk
    early = last + kept - length  # how much of the final state lies before the last chunk
    if early > 0 and last > 0 and (conv_states is not None or not fixed):
        conv_states[..., :early] = x[..., last - early : last]
        conv_states[..., early:] = x[..., last:]
    elif conv_states is not None:
        conv_states.copy_(line[..., -kept:])
    return silu(out).to(x.dtype)


def bad(x, weight, bias, conv_states=None):
    return _kernel(x, weight, bias, conv_states, fixed=False)


def ok(x, weight, bias, conv_states=None):
    return _kernel(x, weight, bias, conv_states, fixed=True)


def example():
    torch.manual_seed(0)
    return tuple(torch.randn(shape).bfloat16() for shape in ((2, 64, 128), (64, 4), (64,), (2, 64, 3)))


def _right(kernel, args):
    wide = [a.double() for a in args]
    pairs = (kernel(*args), reference(*wide)), *zip(args[3:], wide[3:], strict=True)
    return all(torch.allclose(a.double(), b, rtol=1e-2, atol=1e-2) for a, b in pairs)


def _crashes(kernel, args):
    try:
        kernel(*args)
    except TypeError:
        return True
    return False


def trigger():
    assert _right(ok, example())
    args = tuple(torch.randn(shape).bfloat16() for shape in ((1, 64, 1025), (64, 4), (64,)))
    assert _right(ok, (*args, torch.randn(1, 64, 3).bfloat16()))
    assert _right(ok, args)
    assert _crashes(bad, args)
