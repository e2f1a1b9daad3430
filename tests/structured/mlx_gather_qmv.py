"""MLX's gather_qmm for MoE decoding, with 8-bit affine weights packed four to a word. Each group's scale and bias are
applied after the dot product, the bias through the sum of the activations.
"""

import torch

kwargs = {"group_size": 64}


def reference(x, w, scales, biases, indices, group_size=64):
    q = torch.stack([(w >> s) & 255 for s in (0, 8, 16, 24)], -1).flatten(2).float()
    scale, bias = (t.float().repeat_interleave(group_size, -1) for t in (scales, biases))
    return torch.einsum("tk,tenk->ten", x.float(), (q * scale + bias)[indices]).to(x.dtype)


def ok(x, w, scales, biases, indices, group_size=64):
    if w.dtype != torch.int32 or indices.is_floating_point() or not x.is_floating_point():
        raise ValueError("expected floating activations, packed 32-bit weights and integer indices")
    if scales.shape != biases.shape or scales.shape[:-1] != w.shape[:-1]:
        raise ValueError("scales and biases must match the weights")
    if not x.shape[-1] == 4 * w.shape[-1] == group_size * scales.shape[-1]:
        raise ValueError("the last dimension of x does not match the quantised matrix")
    shifts = torch.arange(0, 32, 8, dtype=torch.int32, device=x.device)
    words = group_size // 4
    acc = torch.zeros(*indices.shape, w.shape[1], dtype=torch.float32, device=x.device)
    for g in range(scales.shape[-1]):
        h = x[:, None, g * group_size : (g + 1) * group_size, None].float()
        q = ((w[indices, :, g * words : (g + 1) * words, None] >> shifts) & 255).flatten(-2).float()
        acc += scales[indices, :, g].float() * (q @ h)[..., 0] + biases[indices, :, g].float() * h.sum(2)
    return acc.to(x.dtype)


def example():
    torch.manual_seed(0)
    tokens, experts, n, k = 6, 4, 48, 256
    dense = torch.randn(experts, n, k // 64, 64) * k**-0.5
    low, high = dense.aminmax(dim=-1, keepdim=True)
    scales = (high - low) / 255
    w = ((dense - low) / scales).round().to(torch.uint8).flatten(2).view(torch.int32)
    indices = torch.rand(tokens, experts).topk(2).indices.int()
    return torch.randn(tokens, k).half(), w, scales[..., 0].half(), low[..., 0].half(), indices
