"""fla-org/flash-linear-attention#1103: the squared ReLU of RWKV7's channel mixing loads and stores whole blocks of 4096
elements without a mask, so it rewrites the memory behind a tensor whose size is not a multiple of that.

Chosen: the forward only, in place, as is its default; the input must be contiguous; accesses past the end of the
storage are dropped.
"""

import torch

from tests.reported.comparing import outputs_agree

BLOCK = 4096
in_place = ("x",)


def reference(x):
    return x.copy_(x.relu() ** 2)


def _kernel(x, fixed):
    assert x.is_floating_point() and x.is_contiguous()
    room = x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()
    count = x.numel() if fixed else min(-(-x.numel() // BLOCK) * BLOCK, room)
    for block in x.as_strided((count,), (1,)).split(BLOCK):
        block.copy_(block.float().clamp(min=0).square())
    return x


def bad(x):
    return _kernel(x, fixed=False)


def ok(x):
    return _kernel(x, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(2, 32, 128).bfloat16(),)


def _keeps_to_its_tensor(kernel):
    memory = torch.full((BLOCK,), 3.0).bfloat16()
    x = memory[:600].view(2, 3, 100).normal_()
    return outputs_agree(reference, kernel, (x,), 1e-2) and bool((memory[600:] == 3).all())


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-2)
    assert _keeps_to_its_tensor(ok)
    assert not _keeps_to_its_tensor(bad)
