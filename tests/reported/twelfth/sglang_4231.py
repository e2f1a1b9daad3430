"""sgl-project/sglang#4231 (for #4214): each block of the per-token-group FP8 quantiser takes 16 groups, the grid is
rounded up, and nothing compares a group's number with the total. Unless that total is a multiple of 16, the last block
reads and writes past its tensors.

Chosen: the wrapper allocates the results; an access past a tensor's end is an IndexError; the fix shrinks the block to
a power of two that divides the total, as the real one does.
"""

import torch

from tests.reported.comparing import outputs_agree

LARGEST = 448.0


def reference(x, group=128, eps=1e-10):
    groups = x.float().unflatten(-1, (-1, group))
    scales = groups.abs().amax(-1).clamp(min=eps) / LARGEST
    return (groups / scales[..., None]).clamp(-LARGEST, LARGEST).flatten(-2).to(torch.float8_e4m3fn), scales


def _kernel(x, group, eps, fixed):
    assert x.dtype in (torch.float16, torch.bfloat16, torch.float32) and x.is_contiguous() and x.numel() > 0
    assert group > 0 and group % 8 == 0 and x.shape[-1] % group == 0 and eps > 0
    total = x.numel() // group
    per_block = min(total & -total, 16) if fixed else 16
    ids = torch.arange(-(-total // per_block) * per_block)
    at = ids[:, None] * group + torch.arange(group)
    out, scales = torch.zeros(x.numel()), torch.zeros(total)
    values = x.view(-1)[at].float()
    scales[ids] = values.abs().amax(-1).clamp(min=eps) / LARGEST
    out[at] = (values / scales[ids, None]).clamp(-LARGEST, LARGEST)
    return out.view(x.shape).to(torch.float8_e4m3fn), scales.view(*x.shape[:-1], -1)


def bad(x, group=128, eps=1e-10):
    return _kernel(x, group, eps, fixed=False)


def ok(x, group=128, eps=1e-10):
    return _kernel(x, group, eps, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(64, 256).half(),)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 0)


def trigger():
    assert _right(ok, example())
    args = (torch.randn(3, 1536).half(),)
    assert _right(ok, args)
    try:
        bad(*args)
    except IndexError:
        return
    raise AssertionError("the faulty kernel ran to its end")
