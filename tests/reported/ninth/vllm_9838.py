"""vllm-project/vllm#9838: to store the final state, causal_conv1d loads the shared-memory slot of the thread where the
state begins and always the next slot too. When the state begins in the block's last thread there is no next slot, and
the load is an illegal access.

Chosen: dense batches with SiLU; the state buffer also supplies the initial state; 128 threads with 16 bytes each; a
state that begins before the last chunk is copied directly; the illegal access is an IndexError.
"""

import torch
from torch.nn.functional import conv1d, pad, silu

THREADS = 128
in_place = ("conv_states",)


def reference(x, weight, bias, conv_states):
    line = torch.cat([conv_states, x], 2)
    conv_states.copy_(line[..., x.shape[2] :])
    return silu(conv1d(line, weight[:, None], bias, groups=len(weight)))


def _kernel(x, weight, bias, conv_states, fixed):
    assert x.ndim == 3 and weight.ndim == 2 and bias.shape == (len(weight),) == (x.shape[1],) and x.numel() > 0
    length, kept = x.shape[2], weight.shape[1] - 1
    assert 1 <= kept <= 3, "widths 2 to 4"
    assert conv_states.shape == (*x.shape[:2], kept) and conv_states.dtype == x.dtype
    line = torch.cat([conv_states, x], 2)
    out = bias.float()[:, None]
    for tap in range(kept + 1):
        out = out + line[..., tap : tap + length].float() * weight[:, tap, None].float()
    each = 16 // x.element_size()
    chunk = THREADS * each
    last = (length - 1) // chunk * chunk
    thread, offset = divmod(length - kept - last, each)
    if thread < 0:
        conv_states.copy_(line[..., length:])
    else:
        slots = pad(x[..., last:], (0, -length % chunk)).unflatten(2, (THREADS, each))
        loaded = slots[:, :, thread]
        if not fixed or offset + kept > each:
            loaded = torch.cat([loaded, slots[:, :, thread + 1]], 2)
        conv_states.copy_(loaded[..., offset : offset + kept])
    return silu(out).to(x.dtype)


def bad(x, weight, bias, conv_states):
    return _kernel(x, weight, bias, conv_states, fixed=False)


def ok(x, weight, bias, conv_states):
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
    except IndexError:
        return True
    return False


def trigger():
    assert _right(ok, example())
    args = tuple(torch.randn(shape).bfloat16() for shape in ((1, 64, 1024), (64, 4), (64,), (1, 64, 3)))
    assert _right(ok, args)
    assert _crashes(bad, args)
