"""vllm-project/vllm#31962: the Triton fused MoE kernel multiplied by the router weight and narrowed the accumulator
before it added the expert's bias, so the bias went unweighted. The fix dequantises, adds the bias, applies the router
weight and narrows last.

Chosen: one expert GEMM on unquantised weights; the sorting of tokens into blocks becomes a gather of each token's
experts; the example has no bias, as in the usual MoE test. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

BLOCK_K = 32


def reference(x, w, topk_weights, topk_ids, bias=None):
    out = torch.einsum("mk,mtnk->mtn", x.float(), w[topk_ids.long()].float())
    if bias is not None:
        out = out + bias[topk_ids.long()].float()
    return (out * topk_weights.float()[..., None]).to(x.dtype)


def _kernel(x, w, topk_weights, topk_ids, bias, fixed):
    assert x.shape[1] == w.shape[2] and topk_weights.shape == topk_ids.shape and topk_weights.stride(1) == 1
    ids, routed = topk_ids.long(), topk_weights.float()[..., None]
    acc = torch.zeros(*ids.shape, w.shape[1])
    for a, b in zip(x.split(BLOCK_K, 1), w.split(BLOCK_K, 2)):
        acc = acc + torch.einsum("mk,mtnk->mtn", a.float(), b[ids].float())
    if fixed:
        if bias is not None:
            acc = acc + bias[ids].float()
        return (acc * routed).to(x.dtype)
    acc = (acc * routed).to(x.dtype)
    return acc if bias is None else (acc + bias[ids]).to(x.dtype)


def bad(x, w, topk_weights, topk_ids, bias=None):
    return _kernel(x, w, topk_weights, topk_ids, bias, False)


def ok(x, w, topk_weights, topk_ids, bias=None):
    return _kernel(x, w, topk_weights, topk_ids, bias, True)


def example():
    torch.manual_seed(0)
    weights, ids = torch.randn(33, 8).softmax(-1).topk(2)
    return (torch.randn(33, 128) / 10).bfloat16(), (torch.randn(8, 64, 128) / 10).bfloat16(), weights, ids.int()


def trigger():
    assert relative_error(ok(*example()), reference(*example())) < 1e-2
    args = (*example(), (torch.randn(8, 64) / 10).bfloat16())
    assert relative_error(ok(*args), reference(*args)) < 1e-2
    assert relative_error(bad(*args), reference(*args)) > 0.3
