"""vllm-project/vllm#54773: with at most two tensor-parallel ranks the MXFP4 block scales are swizzled when the weights
are loaded, but the W4A16 expert matmul is always told that they are not. It steps from column to column by the stride
that spans 32 of them, and runs off the end of the scales.

Chosen: loading and one expert matmul are one op, with one expert for each token; the swizzle is a transpose within
tiles of 32 columns by 8 blocks; the memory fault is an IndexError.
"""

import torch

from tests.reported.comparing import outputs_agree

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _decode(packed, scales):
    values = FP4[torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()]
    return values * torch.exp2(scales.float() - 127).repeat_interleave(32, -1)


def reference(x, w, scales, experts, ranks=1):
    return (_decode(w, scales).to(x.dtype)[experts.long()] @ x[..., None])[..., 0]


def _kernel(x, w, scales, experts, ranks, fixed):
    assert x.ndim == 2 and w.ndim == 3 and x.dtype == torch.bfloat16 and w.dtype == scales.dtype == torch.uint8
    count, width, blocks = scales.shape
    assert w.shape == (count, width, blocks * 16) and x.shape[1] == blocks * 32 and experts.shape == (len(x),)
    assert width % 32 == blocks % 8 == 0 and w.numel() > 0 and ranks > 0 and (scales < 255).all()
    assert ((experts >= 0) & (experts < count)).all()
    swizzled, stored = ranks <= 2, scales.contiguous()
    if swizzled:
        stored = stored.view(count, width // 32, 32, blocks // 8, 8).permute(0, 1, 3, 4, 2)
        stored = stored.reshape(count, width // 32, blocks * 32)
    n, k, pitch = torch.arange(width)[:, None], torch.arange(blocks), stored.shape[2]
    at = n // 32 * pitch + k * 32 + n % 32 if swizzled and fixed else n * pitch + k
    out = x.new_zeros(len(x), width)
    for expert in experts.unique().tolist():
        weight = _decode(w[expert], stored.flatten()[expert * width * blocks + at])
        out[experts == expert] = (x[experts == expert].float() @ weight.T).to(x.dtype)
    return out


def bad(x, w, scales, experts, ranks=1):
    return _kernel(x, w, scales, experts, ranks, fixed=False)


def ok(x, w, scales, experts, ranks=1):
    return _kernel(x, w, scales, experts, ranks, fixed=True)


def _packed(*shape):
    *lead, depth = shape
    return torch.randint(256, (*lead, depth // 2)).byte(), torch.randint(122, 127, (*lead, depth // 32)).byte()


def example():
    torch.manual_seed(0)
    return torch.randn(16, 256).bfloat16(), *_packed(8, 256, 256), torch.randint(8, (16,))


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-2)


def trigger():
    assert _right(ok, example())
    args = example()
    assert _right(ok, args)
    try:
        bad(*args)
    except IndexError:
        return
    raise AssertionError("the faulty kernel ran to its end")
