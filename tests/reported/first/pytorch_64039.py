"""pytorch/pytorch#64039: SyncBatchNorm's backward picks its channels-last kernel by grad_output alone, then reads
the input and writes grad_input as channels-last whatever their strides.

The cause is from the fix, #64100. I run it as one rank.
"""

import torch
import torch.nn.functional as F

from tests.reported import as_batch_norm

op = "batch_norm"
cell = {"dtype": "fp32", "autocast": "off"}


def ok(input, running_mean, running_var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5):
    with torch.autocast("cpu", enabled=False):
        m, v, w, b = (None if t is None else t.float() for t in (running_mean, running_var, weight, bias))
        out = F.batch_norm(input.float().unsqueeze(-1).flatten(2).contiguous(), m, v, w, b, training, momentum, eps)
        for old, new in ((running_mean, m), (running_var, v)):
            if training and old is not new:
                old.copy_(new)
        return out.reshape(input.shape).to(input.dtype)


def bad(input, running_mean, running_var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5):
    alias = input.view_as(input)
    out = ok(alias, running_mean, running_var, weight, bias, training, momentum, eps)
    if not (training and input.dim() == 4 and alias.requires_grad):
        return out
    seen, (n, c, h, w), dims = {}, input.shape, (0, 2, 3)

    def elementwise(dx):
        if not seen["dy"].is_contiguous(memory_format=torch.channels_last):
            return dx
        x, dy, last = input.detach().float(), seen["dy"].float(), input.is_contiguous(memory_format=torch.channels_last)
        var, mean = torch.var_mean(x, dims, correction=0, keepdim=True)
        read = x if last else x.contiguous().view(n, h, w, c).permute(0, 3, 1, 2)
        g = dy - dy.mean(dims, True) - (read - mean) * (dy * (x - mean)).mean(dims, True) / (var + eps)
        g = g * (var + eps).rsqrt() * (1 if weight is None else weight.detach().float().view(c, 1, 1))
        return (g if last and input.stride(3) >= c else g.permute(0, 2, 3, 1).reshape(n, c, h, w)).to(dx.dtype)

    out.register_hook(lambda dy: seen.update(dy=dy))
    alias.register_hook(elementwise)
    return out


def trigger():
    torch.manual_seed(0)
    x, dy = torch.randn(4, 6, 10, 1, requires_grad=True), torch.randn(4, 6, 10, 1).transpose(1, 2)
    good, wrong = (torch.autograd.grad(f(x.transpose(1, 2), None, None, training=True), x, dy)[0] for f in (ok, bad))
    var, mean = torch.var_mean(x, (0, 1, 3), correction=0, keepdim=True)
    want = torch.autograd.grad((x - mean) * (var + 1e-5).rsqrt(), x, dy.transpose(1, 2))[0]
    assert torch.allclose(good, want, atol=1e-5)
    assert (wrong - want).abs().max() > 0.1


Bad, Ok = as_batch_norm(bad), as_batch_norm(ok)
