"""Plain references, and two ways to make a sound kernel of any of them."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn

from conformance.torch_compat import tree_map_only


def randn(*shape):
    return torch.randn(*shape, requires_grad=True)


def cast(values, dtype):
    return tree_map_only(torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, values)


def rounding_once(reference):
    def kernel(*args, **kwargs):
        dtype = next(each.dtype for each in args if torch.is_tensor(each) and each.is_floating_point())
        with torch.autocast("cpu", enabled=False):
            return cast(reference(*cast(args, torch.float32), **kwargs), dtype)

    return kernel


class RoundingOnce(nn.Module):
    def __init__(self, reference):
        super().__init__()
        self.inner = copy.deepcopy(reference)

    def forward(self, *args):
        given = [*(each for each in args if torch.is_tensor(each) and each.is_floating_point()), *self.parameters()]
        state = cast(dict([*self.inner.named_parameters(), *self.inner.named_buffers()]), torch.float32)
        with torch.autocast("cpu", enabled=False):
            result = torch.func.functional_call(self.inner, state, cast(args, torch.float32))
        for name, buffer in self.inner.named_buffers():
            buffer.data.copy_(state[name])
        return cast(result, given[0].dtype)


def swiglu(gate, up):
    return F.silu(gate) * up


def rms_norm(x, weight, eps=1e-6):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def attention(query, key, value):
    return (query @ key.mT / math.sqrt(query.shape[-1])).softmax(-1) @ value


def router(logits):
    weights, experts = logits.softmax(-1).topk(2, -1)
    return {"weights": weights / weights.sum(-1, keepdim=True), "experts": experts}
