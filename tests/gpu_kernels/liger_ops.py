"""Kernels of Liger (liger-kernel 0.8.7), called as a user would call them."""

import math

import torch
import torch.nn.functional as F
from liger_kernel.transformers import functional as liger

from . import Case, randn


def geglu(device):
    def reference(a, b):
        return F.gelu(a, approximate="tanh") * b

    return Case(liger.liger_geglu, reference, (randn(device, 2, 16, 256), randn(device, 2, 16, 256)))


def relu_squared(device):
    def reference(x):
        return F.relu(x).square()

    return Case(liger.liger_relu_squared, reference, (randn(device, 2, 16, 256, dtype=torch.float16),))


def dyt(device):
    def reference(x, alpha, gamma, beta):
        return gamma * torch.tanh(alpha * x) + beta

    alpha = torch.tensor([0.5], device=device, dtype=torch.bfloat16, requires_grad=True)
    return Case(liger.liger_dyt, reference, (randn(device, 2, 16, 256), alpha, randn(device, 256), randn(device, 256)))


def poly_norm(device):
    def reference(X, W, B, eps=1e-6):
        def norm(u):
            return u * torch.rsqrt(u.square().mean(-1, keepdim=True) + eps)

        x, w = X.float(), W.float()
        return (w[0] * norm(x**3) + w[1] * norm(x**2) + w[2] * norm(x) + B.float()).to(X.dtype)

    weight = torch.tensor([0.3, 0.4, 0.25], device=device, dtype=torch.bfloat16, requires_grad=True)
    bias = torch.tensor(1.0, device=device, dtype=torch.bfloat16, requires_grad=True)
    return Case(liger.liger_poly_norm, reference, (randn(device, 2, 16, 256), weight, bias))


def jsd(device):
    def reference(input, target):
        log_q, log_p = input.float(), target.float()
        log_m = torch.logaddexp(log_q, log_p) - math.log(2)
        loss = log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)
        return (loss.sum() / (2 * len(input))).to(input.dtype)

    student, teacher = (randn(device, 16, 512, dtype=torch.float32, grad=False).log_softmax(-1) for _ in range(2))
    return Case(liger.liger_jsd, reference, (student.requires_grad_(), teacher))


def tvd(device):
    def kernel(p, q):
        return liger.liger_tvd(p, q, reduction="batchmean")

    def reference(p, q):
        return (p.float() - q.float()).abs().sum() / (2 * len(p))

    p, q = (randn(device, 16, 512, grad=False).softmax(-1) for _ in range(2))
    return Case(kernel, reference, (p.requires_grad_(), q))


def sparsemax(device):
    def reference(input, dim=-1):
        x = input.float().transpose(dim, -1)
        x = x - x.detach().amax(-1, keepdim=True)
        z = x.sort(-1, descending=True).values
        ranks = torch.arange(1, x.shape[-1] + 1, device=x.device)
        support = 1 + ranks * z > z.cumsum(-1)
        tau = (z.where(support, 0).sum(-1, keepdim=True) - 1) / support.sum(-1, keepdim=True)
        return F.relu(x - tau).transpose(dim, -1).to(input.dtype)

    return Case(liger.liger_sparsemax, reference, (randn(device, 2, 16, 128, dtype=torch.float32),))


def qwen2vl_mrope(device):
    sections = [16, 24, 24]  # Qwen2-VL's, for heads of 128

    def kernel(q, k, cos, sin):
        return liger.liger_qwen2vl_mrope(q, k, cos, sin, sections)

    def reference(q, k, cos, sin):
        def pick(table):
            return torch.cat([part[i % 3] for i, part in enumerate(table.split(sections * 2, -1))], -1)[:, None]

        def rotate(x):
            a, b = x.chunk(2, -1)
            return x * pick(cos) + torch.cat([-b, a], -1) * pick(sin)

        return rotate(q), rotate(k)

    def example(batch=2, length=16, kv_heads=2):
        # Heads are split off a projection and transposed, as in the model.
        q, k = (randn(device, batch, length, h, 128, grad=False).transpose(1, 2) for h in (2 * kv_heads, kv_heads))
        rates = 1e6 ** -(torch.arange(64, device=device) / 64)
        angles = torch.randint(length, (3, batch, length, 1), device=device) * rates.repeat(2)
        return q.requires_grad_(), k.requires_grad_(), angles.cos().bfloat16(), angles.sin().bfloat16()

    return Case(kernel, reference, example, options={"fixed": ["cos", "sin"]})


CASES = {case.__name__: case for case in (geglu, relu_squared, dyt, poly_norm, jsd, tvd, sparsemax, qwen2vl_mrope)}
