"""PyTorch's own GPU paths, each against the same maths spelled out."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.adamw import adamw

from . import Case


def randn(device, *shape, dtype=torch.bfloat16, grad=True, scale=1.0):
    return (scale * torch.randn(shape, device=device)).to(dtype).requires_grad_(grad)


def attention(q, k, v, bias=None, is_causal=False):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    if bias is not None:
        scores = scores + bias
    if is_causal:
        future = torch.ones(scores.shape[-2:], device=q.device, dtype=torch.bool).triu(1)
        scores = scores.masked_fill(future, -torch.inf)
    return scores.softmax(-1).to(v.dtype) @ v


def causal_gqa(device, backend):
    def kernel(q, k, v, is_causal=False):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)

    def reference(q, k, v, is_causal=False):
        return attention(q, k, v, is_causal=is_causal)

    return Case(kernel, reference, tuple(randn(device, 2, heads, 128, 64) for heads in (8, 4, 4)), {"is_causal": True})


def sdpa_flash(device):
    return causal_gqa(device, SDPBackend.FLASH_ATTENTION)


def sdpa_cudnn(device):
    return causal_gqa(device, SDPBackend.CUDNN_ATTENTION)


def sdpa_efficient(device):
    # This back end has no GQA. It is the one that takes a learned bias.
    def kernel(q, k, v, bias):
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, attn_mask=bias)

    def reference(q, k, v, bias):
        return attention(q, k, v, bias)

    return Case(kernel, reference, tuple(randn(device, 2, 4, 96, n, dtype=torch.float16) for n in (64, 64, 64, 96)))


def plain_rms_norm(x, weight):
    h = x.float()
    return (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


def rms_norm(device):
    def kernel(x, weight):
        return F.rms_norm(x, weight.shape, weight, 1e-6)

    return Case(kernel, plain_rms_norm, (randn(device, 2, 16, 256), randn(device, 256)))


def compiled_rms_norm_swiglu(device):
    def block(x, weight, gate, up):
        h = plain_rms_norm(x, weight)
        return F.silu(F.linear(h, gate)) * F.linear(h, up)

    gate, up = (randn(device, 384, 128, scale=128**-0.5) for _ in range(2))
    return Case(torch.compile(block, dynamic=True), block, (randn(device, 32, 128), randn(device, 128), gate, up))


def conv2d_channels_last(device):
    def kernel(x, weight, bias):
        return F.conv2d(x, weight, bias, padding=1)

    def reference(x, weight, bias):
        out = weight.flatten(1) @ F.unfold(x, weight.shape[2:], padding=1) + bias[:, None]
        return out.unflatten(2, (x.shape[2] + 3 - weight.shape[2], -1))

    x, weight = (
        randn(device, *shape, dtype=torch.float16, grad=False, scale=scale)
        .contiguous(memory_format=torch.channels_last)
        .requires_grad_()
        for shape, scale in [((2, 16, 14, 14), 1.0), ((32, 16, 3, 3), 1 / 12)]
    )
    return Case(kernel, reference, (x, weight, randn(device, 32, dtype=torch.float16)))


def embedding_bag(device):
    def kernel(indices, weight):
        return F.embedding_bag(indices, weight, mode="mean")

    def reference(indices, weight):
        return weight.float()[indices].mean(1).to(weight.dtype)

    return Case(kernel, reference, (torch.randint(100, (16, 8), device=device), randn(device, 100, 64)))


def index_add(device):
    def kernel(x, index, source):
        return x.index_add(0, index, source)

    def reference(x, index, source):
        hits = torch.arange(len(x), device=x.device)[:, None] == index
        return x + hits.to(source.dtype) @ source

    return Case(
        kernel, reference, (randn(device, 24, 64), torch.randint(24, (48,), device=device), randn(device, 48, 64))
    )


def cumsum(device):
    def kernel(x):
        return x.cumsum(-1)

    def reference(x):
        return x.double().cumsum(-1).to(x.dtype)

    return Case(kernel, reference, (randn(device, 16, 256),))


def addmm(device):
    def reference(bias, a, b):
        return (bias.float() + a.float() @ b.float()).to(a.dtype)

    return Case(torch.addmm, reference, (randn(device, 96), randn(device, 32, 128), randn(device, 128, 96)))


def grouped_mm(device):
    def kernel(x, weight, offsets):
        return F.grouped_mm(x, weight.mT, offs=offsets)

    def reference(x, weight, offsets):
        groups = x.tensor_split(offsets[:-1].tolist())
        return torch.cat([rows @ expert.mT for rows, expert in zip(groups, weight, strict=True)])

    def example(rows=128, width=64, out=96):
        # Each expert's tokens are padded to a multiple of 16, as MoE layers pad them for this kernel's alignment.
        unit = 16 * -(-rows // 128)
        offsets = unit * torch.tensor([1, 4, 6, 8], device=device, dtype=torch.int32)
        return randn(device, 8 * unit, width), randn(device, 4, out, width, scale=width**-0.5), offsets

    return Case(kernel, reference, example, options={"fixed": ["offsets"]})


def fused_adamw(device):
    lr, beta1, beta2, eps, decay, step = 1e-3, 0.9, 0.95, 1e-8, 0.1, 10

    def kernel(param, grad, exp_avg, exp_avg_sq):
        done = torch.full((), step - 1, device=param.device, dtype=torch.float32)
        settings = {"lr": lr, "beta1": beta1, "beta2": beta2, "eps": eps, "weight_decay": decay}
        adamw(
            [param], [grad], [exp_avg], [exp_avg_sq], [], [done], fused=True, amsgrad=False, maximize=False, **settings
        )
        return param

    def reference(param, grad, exp_avg, exp_avg_sq):
        exp_avg.copy_(beta1 * exp_avg + (1 - beta1) * grad)
        exp_avg_sq.copy_(beta2 * exp_avg_sq + (1 - beta2) * grad.square())
        update = exp_avg / (1 - beta1**step) / ((exp_avg_sq / (1 - beta2**step)).sqrt() + eps)
        return param.copy_(param * (1 - lr * decay) - lr * update)

    param, grad, exp_avg, rms = (
        randn(device, 64, 128, dtype=torch.float32, grad=False, scale=scale) for scale in (0.02, 0.01, 0.003, 0.01)
    )
    options = {"in_place": ["param", "exp_avg", "exp_avg_sq"], "skip": ["backward"]}
    return Case(kernel, reference, (param, grad, exp_avg, rms.square()), options=options)


CASES = {
    case.__name__: case
    for case in (
        sdpa_flash,
        sdpa_cudnn,
        sdpa_efficient,
        rms_norm,
        compiled_rms_norm_swiglu,
        conv2d_channels_last,
        embedding_bag,
        index_add,
        cumsum,
        addmm,
        grouped_mm,
        fused_adamw,
    )
}
