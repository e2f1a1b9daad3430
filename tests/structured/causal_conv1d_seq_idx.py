"""Mamba's depthwise causal_conv1d with SiLU over packed sequences in channel-last layout, where a non-decreasing
seq_idx stops taps at sequence boundaries.
"""

import torch
import torch.nn.functional as F


def reference(x, weight, bias, seq_idx):
    dim, width = weight.shape
    rows = []
    for b in range(x.shape[0]):
        lengths = torch.unique_consecutive(seq_idx[b], return_counts=True)[1].tolist()
        parts = [
            F.conv1d(F.pad(part, (width - 1, 0)), weight.unsqueeze(1), bias, groups=dim)
            for part in x[b].to(weight.dtype).split(lengths, dim=-1)
        ]
        rows.append(torch.cat(parts, dim=-1))
    return F.silu(torch.stack(rows)).to(x.dtype)


def _taps(x, weight, bias, seq_idx):
    seqlen, width = x.shape[2], weight.shape[1]
    padded, ids = F.pad(x.float(), (width - 1, 0)), F.pad(seq_idx, (width - 1, 0), value=-1)
    same = [(ids[:, w : w + seqlen] == seq_idx)[:, None] for w in range(width)]
    taps = [torch.where(same[w], padded[..., w : w + seqlen], 0) for w in range(width)]
    acc = bias.float()[:, None]
    for w in range(width):
        acc = acc + weight[:, w, None].float() * taps[w]
    return acc, taps, same


class CausalConv1d(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, seq_idx):
        ctx.save_for_backward(x, weight, bias, seq_idx)
        acc = _taps(x, weight, bias, seq_idx)[0]
        return torch.empty_like(x).copy_(acc / (1 + torch.exp(-acc)))

    @staticmethod
    def backward(ctx, dout):
        x, weight, bias, seq_idx = ctx.saved_tensors
        seqlen, width = x.shape[2], weight.shape[1]
        acc, taps, same = _taps(x, weight, bias, seq_idx)
        sigmoid = acc.sigmoid()
        d = dout.float() * sigmoid * (1 + acc * (1 - sigmoid))
        dx = torch.zeros(*x.shape[:2], seqlen + width - 1)
        for w in range(width):
            dx[..., w : w + seqlen] += torch.where(same[w], d * weight[:, w, None].float(), 0)
        dweight = torch.stack([(d * tap).sum((0, 2)) for tap in taps], 1)
        return dx[..., width - 1 :].to(x.dtype), dweight.to(weight.dtype), d.sum((0, 2)).to(bias.dtype), None


def ok(x, weight, bias, seq_idx):
    batch, dim, seqlen = x.shape
    assert x.stride(1) == 1, "seq_idx is only supported for channel-last layout"
    assert dim % 8 == 0 and weight.shape[0] == dim and 2 <= weight.shape[1] <= 4
    assert bias.shape == (dim,) and bias.dtype == weight.dtype
    assert seq_idx.shape == (batch, seqlen) and seq_idx.dtype == torch.int32
    return CausalConv1d.apply(x, weight, bias, seq_idx.contiguous())


def example():
    x = torch.randn(2, 128, 64, dtype=torch.bfloat16).transpose(1, 2).requires_grad_()
    seq_idx = torch.randint(0, 4, (2, 128), dtype=torch.int32).sort(dim=1).values
    return x, torch.randn(64, 4, requires_grad=True), torch.randn(64, requires_grad=True), seq_idx
