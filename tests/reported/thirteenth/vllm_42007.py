"""vllm-project/vllm#42007: an FP8 MoE layer quantises its activations before the experts run, and the LoRA kernel is
handed those FP8 codes without their scale. The adapter's correction is off by that scale.

Chosen: only the first projection; a weight scale selects the FP8 path, with one scale for each expert and for each
token; the weights' codes are held in the activations' dtype; the everyday test is the unquantised layer.
"""

import torch

from tests.reported.comparing import outputs_agree


def _quantise(x):
    scale = x.float().abs().amax(-1, keepdim=True).clamp_min(1e-10) / 448
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float(), scale


def reference(x, w, lora_a, lora_b, ids, w_scale=None):
    wide, ids = torch.promote_types(x.dtype, torch.float32), ids.long()
    base, w = x.to(wide), w.to(wide)
    if w_scale is not None:
        codes, scale = _quantise(x)
        base, w = codes.to(wide) * scale, w * w_scale[:, None, None]
    delta = lora_b.to(wide) @ lora_a.to(wide)
    out = torch.einsum("tk,enk->ten", base, w) + torch.einsum("tk,enk->ten", x.to(wide), delta)
    return out[torch.arange(len(x))[:, None], ids].to(x.dtype)


def _kernel(x, w, lora_a, lora_b, ids, w_scale, fixed):
    assert x.ndim == ids.ndim == 2 and w.ndim == lora_a.ndim == lora_b.ndim == 3 and len(ids) == len(x)
    assert x.dtype == w.dtype == lora_a.dtype == lora_b.dtype and x.dtype in (
        torch.float16,
        torch.bfloat16,
        torch.float32,
    )
    (experts, width, depth), rank = w.shape, lora_a.shape[1]
    assert x.shape[1] == depth > 0 and lora_a.shape == (experts, rank, depth) and lora_b.shape == (experts, width, rank)
    assert ((ids >= 0) & (ids < experts)).all() and (w_scale is None or w_scale.shape == (experts,))
    hidden, scale = (x.float(), None) if w_scale is None else _quantise(x)
    lora_input = x.float() if fixed else hidden
    out = torch.zeros(*ids.shape, width)
    for e in range(experts):
        token, slot = (ids == e).nonzero(as_tuple=True)
        acc = hidden[token] @ w[e].float().T
        if scale is not None:
            acc = acc * scale[token] * w_scale[e].float()
        out[token, slot] = acc + lora_input[token] @ lora_a[e].float().T @ lora_b[e].float().T
    return out.to(x.dtype)


def bad(x, w, lora_a, lora_b, ids, w_scale=None):
    return _kernel(x, w, lora_a, lora_b, ids, w_scale, fixed=False)


def ok(x, w, lora_a, lora_b, ids, w_scale=None):
    return _kernel(x, w, lora_a, lora_b, ids, w_scale, fixed=True)


def example():
    torch.manual_seed(0)
    x, ids = torch.randn(16, 128).bfloat16(), torch.rand(16, 4).topk(2).indices
    w, a, b = ((0.1 * torch.randn(4, *shape)).bfloat16() for shape in ((64, 128), (8, 128), (64, 8)))
    return x, w, a, b, ids


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-2)


def trigger():
    assert _right(ok, example())
    x, w, a, b, ids = example()
    args = x, (w * 512).to(torch.float8_e4m3fn).bfloat16(), a, b, ids, torch.full((4,), 1 / 512)
    assert _right(ok, args)
    assert not _right(bad, args)
