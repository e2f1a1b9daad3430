"""A model with one faulty layer, for `conformance audit`."""

from collections import OrderedDict

import torch
from torch import nn


class OnePassNorm(nn.Module):
    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        variance = (x * x).mean(-1, keepdim=True) - mean * mean
        return (x - mean) * torch.rsqrt(variance.abs() + 1e-5)


def factory():
    layers = OrderedDict(first=nn.Linear(32, 64), norm=OnePassNorm(), hidden=nn.Linear(64, 64), gelu=nn.GELU())
    model = nn.Sequential(layers | {"head": nn.Linear(64, 10)})
    nn.init.constant_(model.first.bias, 4.0)
    labels = torch.randint(10, (128,))
    return model, (torch.randn(128, 32),), lambda logits: nn.functional.cross_entropy(logits.float(), labels)
