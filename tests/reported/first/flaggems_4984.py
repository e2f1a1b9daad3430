"""flagos-ai/FlagGems#4984: group_norm pads a group to a power of two and masks by C alone, so its statistics take in
channels of the next group.

The cause is from the fix, #4985. Where two programs race to store a channel, I let its owner win.
"""

import torch
import torch.nn.functional as F

kwargs = {"num_groups": 4}
cell = {"dtype": "fp32", "autocast": "off"}


def reference(x, weight, bias, num_groups=4):
    return F.group_norm(x, num_groups, weight, bias, 1e-5)


def example(batch=2, channels_per_group=8, height=8, width=8):
    channels = 4 * channels_per_group
    return tuple(torch.randn(s, requires_grad=True) for s in ((batch, channels, height, width), channels, channels))


def kernel(x, weight, bias, num_groups, lanes):
    with torch.autocast("cpu", enabled=False):
        flat, size, out = x.float().flatten(2), x.shape[1] // num_groups, []
        count = size * flat.shape[2]
        for start in range(0, x.shape[1], size):
            block = flat[:, start : start + lanes]
            centred = block - block.sum((1, 2), keepdim=True) / count
            out.append(centred[:, :size] * (centred.square().sum((1, 2), keepdim=True) / count + 1e-5).rsqrt())
        return (torch.cat(out, 1) * weight.float()[:, None] + bias.float()[:, None]).reshape(x.shape).to(x.dtype)


def ok(x, weight, bias, num_groups=4):
    return kernel(x, weight, bias, num_groups, x.shape[1] // num_groups)


def bad(x, weight, bias, num_groups=4):
    return kernel(x, weight, bias, num_groups, 1 << (x.shape[1] // num_groups - 1).bit_length())


def trigger():
    torch.manual_seed(0)
    args = torch.randn(1, 48, 32, 32), torch.ones(48), torch.zeros(48), 16
    assert torch.allclose(ok(*args), reference(*args), atol=1e-5)
    assert (bad(*args) - reference(*args)).abs().max() > 0.3
