"""ggml-org/llama.cpp#25027: the Vulkan step shader tests x >= 0 where the CPU tests x > 0, so it gives one at zero.

Chosen: from the report's text alone; one invocation for each element, in fp32.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(x):
    return (x > 0).to(x.dtype)


def _kernel(x, fixed):
    assert x.dtype in (torch.float32, torch.float16) and x.dim() <= 4
    flat = x.reshape(-1).float()
    return torch.where(flat > 0 if fixed else flat >= 0, 1.0, 0.0).to(x.dtype).reshape(x.shape)


def bad(x):
    return _kernel(x, fixed=False)


def ok(x):
    return _kernel(x, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.empty(2, 2, 2, 128).uniform_(-150, 150),)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 0)


def trigger():
    assert _right(ok, example())
    args = (torch.tensor([-1.0, 0.0, 1.0]),)
    assert _right(ok, args)
    assert not _right(bad, args)
