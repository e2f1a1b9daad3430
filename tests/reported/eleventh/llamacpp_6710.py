"""ggml-org/llama.cpp#6710: the llamafile matmul quantises the activations into a workspace and finds each matrix of the
batch there by an offset that ignores the size of a quantisation block. Every matrix but the first is read from the
wrong place.

Chosen: Q8_0, with codes and scales apart; the offset counts one block per element; the workspace is zero past its end.
"""

import torch

from tests.reported.comparing import outputs_agree

BLOCK = 32


def _q8(x):
    blocks = x.float().unflatten(-1, (-1, BLOCK))
    step = blocks.abs().amax(-1, keepdim=True) / 127
    return torch.where(step == 0, 0, blocks / step).round(), step.half().float()


def reference(codes, scales, x):
    weights = codes.to(x.dtype) * scales.to(x.dtype).repeat_interleave(BLOCK, -1)
    levels, step = _q8(x)
    return (levels.to(x.dtype) * step).flatten(-2) @ weights.mT


def _kernel(codes, scales, x, fixed):
    assert codes.ndim == x.ndim == 3 and len(codes) == len(x) and codes.shape[2] == x.shape[2] and x.numel() > 0
    assert codes.dtype == torch.int8 and scales.dtype == torch.float16 and x.dtype == torch.float32
    assert x.shape[2] % BLOCK == 0 and scales.shape == (*codes.shape[:2], x.shape[2] // BLOCK)
    workspace = torch.cat([torch.cat(_q8(x), -1).flatten(0, 2), torch.zeros(1, BLOCK + 1)])
    count, out = x[0].numel() // BLOCK, []
    for i in range(len(x)):
        places = i * (count if fixed else x[0].numel()) + torch.arange(count)
        blocks = workspace[places.clamp(max=len(workspace) - 1)].view(x.shape[1], -1, BLOCK + 1)
        dots = torch.einsum("nbi,mbi->nmb", blocks[..., :BLOCK], codes[i].float().unflatten(1, (-1, BLOCK)))
        out.append((dots * blocks[:, None, :, BLOCK] * scales[i].float()).sum(-1))
    return torch.stack(out)


def bad(codes, scales, x):
    return _kernel(codes, scales, x, fixed=False)


def ok(codes, scales, x):
    return _kernel(codes, scales, x, fixed=True)


def example():
    torch.manual_seed(0)
    codes, scales = _q8(torch.randn(2, 16, 256))
    return codes.flatten(2).to(torch.int8), scales[..., 0].half(), torch.randn(2, 8, 256)


def trigger():
    args = example()
    assert outputs_agree(reference, bad, [a[:1] for a in args], 1e-4)
    assert outputs_agree(reference, ok, args, 1e-4)
    assert not outputs_agree(reference, bad, args, 1e-4)
