"""Kernels of flash-linear-attention (fla-core 0.6.2), called as a user would call them."""

import torch
import torch.nn.functional as F
from fla.modules.activations import swiglu
from fla.modules.causal_conv1d import causal_conv1d
from fla.modules.fused_cross_entropy import cross_entropy_loss
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.modules.norm.l2norm import l2norm
from fla.modules.norm.layernorm import layer_norm
from fla.modules.rotary import rotary_embedding
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.gated_delta_rule.naive import naive_chunk_gated_delta_rule
from fla.ops.hgrn import fused_recurrent_hgrn
from fla.ops.hgrn.naive import naive_recurrent_hgrn
from fla.ops.simple_gla import chunk_simple_gla
from fla.ops.simple_gla.naive import naive_chunk_simple_gla
from fla.ops.utils import chunk_local_cumsum

from . import Case, randn


def log_gate(device, *shape, dtype=torch.float32):
    return F.logsigmoid(torch.randn(shape, device=device) + 2).to(dtype)


def l2_normalise(x, eps=1e-6):
    x = x.float()
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + eps)


def l2_norm(device):
    def reference(x, eps=1e-6):
        return l2_normalise(x, eps).to(x.dtype)

    return Case(l2norm, reference, (randn(device, 2, 16, 4, 64),))


def layernorm(device):
    def reference(x, weight, bias, eps=1e-5):
        return F.layer_norm(x.float(), x.shape[-1:], weight.float(), bias.float(), eps).to(x.dtype)

    # Above a width of 512 the library takes its row kernels, as it does in any real model.
    return Case(layer_norm, reference, tuple(randn(device, *shape) for shape in [(2, 16, 768), (768,), (768,)]))


def gated_rms_norm(device):
    def kernel(x, g, weight):
        return rms_norm_gated(x, g, weight, None, eps=1e-6)

    def reference(x, g, weight):
        h = x.float()
        h = h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6)
        return (h * weight.float() * F.silu(g.float())).to(x.dtype)

    return Case(kernel, reference, (randn(device, 2, 16, 4, 64), randn(device, 2, 16, 4, 64), randn(device, 64)))


def swish_glu(device):
    def reference(x, y):
        return F.silu(x) * y

    return Case(swiglu, reference, tuple(randn(device, 2, 16, 256, dtype=torch.float16) for _ in range(2)))


def rotary(device):
    def reference(x, cos, sin):
        cos, sin = cos[: x.shape[1], None], sin[: x.shape[1], None]
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def example(batch=2, length=32, heads=4, half=32):
        rates = 10000 ** -(torch.arange(half, device=device) / half)
        angles = torch.arange(length, device=device)[:, None] * rates
        return randn(device, batch, length, heads, 2 * half), angles.cos().bfloat16(), angles.sin().bfloat16()

    return Case(rotary_embedding, reference, example, options={"fixed": ["cos", "sin"]})


def causal_conv(device):
    def kernel(x, weight, bias):
        return causal_conv1d(x, weight, bias, activation="silu", backend="triton")[0]

    def reference(x, weight, bias):
        padded = F.pad(x.mT, (weight.shape[1] - 1, 0))
        return F.silu(F.conv1d(padded, weight[:, None], bias, groups=weight.shape[0])).mT

    return Case(kernel, reference, (randn(device, 2, 48, 128), randn(device, 128, 4), randn(device, 128)))


def local_cumsum(device):
    def kernel(g):
        return chunk_local_cumsum(g, chunk_size=64)

    def reference(g):
        chunks = F.pad(g.float(), (0, 0, 0, -g.shape[1] % 64)).unflatten(1, (-1, 64))
        return chunks.cumsum(2).flatten(1, 2)[:, : g.shape[1]]

    return Case(kernel, reference, (log_gate(device, 2, 128, 4, dtype=torch.bfloat16),), options={"skip": ["backward"]})


def cross_entropy(device):
    def kernel(logits, target, label_smoothing=0.0):
        return cross_entropy_loss(logits, target, label_smoothing=label_smoothing)[0]

    def reference(logits, target, label_smoothing=0.0):
        return F.cross_entropy(logits.float(), target, reduction="none", label_smoothing=label_smoothing)

    target = torch.randint(1000, (32,), device=device)
    target[-3:] = -100
    return Case(kernel, reference, (randn(device, 32, 1000), target), {"label_smoothing": 0.1})


def recurrent_hgrn(device):
    args = randn(device, 2, 32, 128), log_gate(device, 2, 32, 128, dtype=torch.bfloat16).requires_grad_()

    def kernel(x, g):
        return fused_recurrent_hgrn(x, g)[0]

    def reference(x, g):
        return naive_recurrent_hgrn(x, g)[0]

    return Case(kernel, reference, args)


def qkv(device, grad):
    return tuple(randn(device, 2, 128, 4, 64, grad=grad) for _ in range(3))


# On Hopper with Triton 3.4 to 3.7.0 the library refuses the backward pass of a gated chunk kernel.
# So the gated ones run forward only, and the ungated one covers the backward pass.
def chunked_linear_attention(device):
    def kernel(q, k, v):
        return chunk_simple_gla(q, k, v)[0]

    def reference(q, k, v):
        return naive_chunk_simple_gla(q, k, v, q.new_zeros(q.shape[:3]))[0].to(v.dtype)

    return Case(kernel, reference, qkv(device, grad=True))


def chunked_simple_gla(device):
    def kernel(q, k, v, g):
        return chunk_simple_gla(q, k, v, g, output_final_state=True)

    def reference(q, k, v, g):
        out, state = naive_chunk_simple_gla(q, k, v, g, output_final_state=True)
        return out.to(v.dtype), state

    args = *qkv(device, grad=False), log_gate(device, 2, 128, 4)
    return Case(kernel, reference, args, options={"skip": ["backward"]})


def chunked_gated_delta_rule(device):
    def kernel(q, k, v, g, beta):
        return chunk_gated_delta_rule(q, k, v, g, beta, output_final_state=True, use_qk_l2norm_in_kernel=True)

    def reference(q, k, v, g, beta):
        q, k = l2_normalise(q).to(q.dtype), l2_normalise(k).to(k.dtype)
        out, state = naive_chunk_gated_delta_rule(q, k, v, g, beta, output_final_state=True)
        return out.to(v.dtype), state

    args = *qkv(device, grad=False), log_gate(device, 2, 128, 4), randn(device, 2, 128, 4, grad=False).sigmoid()
    return Case(kernel, reference, args, options={"skip": ["backward"]})


CASES = {
    "l2norm": l2_norm,
    "layer_norm": layernorm,
    "rms_norm_gated": gated_rms_norm,
    "swiglu": swish_glu,
    "rotary": rotary,
    "causal_conv1d": causal_conv,
    "chunk_local_cumsum": local_cumsum,
    "cross_entropy": cross_entropy,
    "fused_recurrent_hgrn": recurrent_hgrn,
    "chunk_simple_gla_ungated": chunked_linear_attention,
    "chunk_simple_gla": chunked_simple_gla,
    "chunk_gated_delta_rule": chunked_gated_delta_rule,
}
