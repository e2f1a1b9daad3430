"""flashinfer-ai/flashinfer#787: the MLA decode kernel runs its online softmax in base 2 but does not fold log2(e)
into the softmax scale, so the attention weights are too flat.

Chosen: a dense cache with one length for all requests; the rotary parts arrive already rotated; tiles of 64 keys.
"""

import math

import torch

TILE = 64
kwargs = {"sm_scale": 192**-0.5}


def reference(q_nope, q_pe, ckv, kpe, sm_scale):
    scores = (q_nope @ ckv.mT + q_pe @ kpe.mT) * sm_scale
    return scores.softmax(-1) @ ckv


def _decode(q_nope, q_pe, ckv, kpe, sm_scale, fixed):
    batch, heads, rank = q_nope.shape
    length = ckv.shape[1]
    assert q_nope.dtype == q_pe.dtype == ckv.dtype == kpe.dtype and ckv.dtype in (torch.float16, torch.bfloat16)
    assert ckv.shape == (batch, length, rank) and length > 0
    assert q_pe.shape[:2] == (batch, heads) and kpe.shape == (batch, length, q_pe.shape[2])
    scale = sm_scale * math.log2(math.e) if fixed else sm_scale
    top, total = torch.full((batch, heads, 1), -torch.inf), torch.zeros(batch, heads, 1)
    acc = torch.zeros(batch, heads, rank)
    for latent, rotary in zip(ckv.float().split(TILE, 1), kpe.float().split(TILE, 1)):
        scores = (q_nope.float() @ latent.mT + q_pe.float() @ rotary.mT) * scale
        new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
        p, shrink = (scores - new_top).exp2(), (top - new_top).exp2()
        acc, total, top = acc * shrink + p @ latent, total * shrink + p.sum(-1, keepdim=True), new_top
    return (acc / total).to(q_nope.dtype)


def bad(q_nope, q_pe, ckv, kpe, sm_scale):
    return _decode(q_nope, q_pe, ckv, kpe, sm_scale, False)


def ok(q_nope, q_pe, ckv, kpe, sm_scale):
    return _decode(q_nope, q_pe, ckv, kpe, sm_scale, True)


def example():
    shapes = (2, 16, 512), (2, 16, 64), (2, 128, 512), (2, 128, 64)
    return tuple(torch.randn(shape, dtype=torch.float16) for shape in shapes)


def trigger():
    torch.manual_seed(0)
    args = example()
    want = reference(*(a.double() for a in args), **kwargs)
    assert torch.allclose(ok(*args, **kwargs).double(), want, rtol=2e-3, atol=1e-4)
    assert (bad(*args, **kwargs).double() - want).abs().max() > 0.1
