"""unslothai/unsloth#4026: 4-bit weights are dequantised into one global buffer, which keeps the dtype of the first
model that used it when a model of another dtype follows in the same process.

Chosen: the fault is as the fix shows it; the dequantisation is followed by the linear layer's matmul, which is where
the stale dtype raises; the scales are not themselves quantised; the code book is 16 normal quantiles; each version has
a buffer of its own.
"""

import torch

from tests.reported.comparing import outputs_agree

BLOCK = 64
_CODE = torch.special.ndtri(torch.linspace(0.03, 0.97, 16))
_CODE = _CODE / _CODE.max()
_BUFFERS = {}


def _weight(packed, absmax):
    codes = torch.stack([packed >> 4, packed & 15], -1).long()
    return (_CODE.to(absmax.dtype)[codes].reshape(-1, BLOCK) * absmax[:, None]).reshape(len(packed), -1)


def reference(x, packed, absmax):
    return x @ _weight(packed, absmax).to(x.dtype).T


def _kernel(x, packed, absmax, fixed):
    size = 2 * packed.numel()
    assert x.dtype in (torch.float16, torch.bfloat16) and packed.dtype == torch.uint8
    assert x.shape[-1] == 2 * packed.shape[1] and absmax.shape == (size // BLOCK,) and size % BLOCK == 0
    buffer = _BUFFERS.get(fixed)
    with torch.inference_mode(False):
        if buffer is None or (fixed and buffer.dtype != x.dtype):
            buffer = _BUFFERS[fixed] = torch.empty(size, dtype=x.dtype)
        elif len(buffer) < size:
            buffer = _BUFFERS[fixed] = buffer.new_empty(size)
    weight = buffer[:size].view(len(packed), -1)
    # The dequantiser is given a bare pointer and writes the layer's dtype through it.
    weight.view(x.dtype).copy_(_weight(packed, absmax.detach().float()))
    return x @ weight.T.clone()


def bad(x, packed, absmax):
    return _kernel(x, packed, absmax, fixed=False)


def ok(x, packed, absmax):
    return _kernel(x, packed, absmax, fixed=True)


def example():
    torch.manual_seed(0)
    packed = torch.randint(256, (32, 64), dtype=torch.uint8)
    return torch.randn(8, 128).bfloat16(), packed, 0.05 + 0.02 * torch.rand(64)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-2)


def trigger():
    first = example()
    second = (first[0].half(), *first[1:])
    _BUFFERS.clear()
    assert _right(ok, first)
    assert _right(ok, second)
    assert _right(bad, first)
    raised = False
    try:
        bad(*second)
    except RuntimeError:
        raised = True
    _BUFFERS.clear()
    assert raised
