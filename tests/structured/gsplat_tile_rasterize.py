"""gsplat's rasterize_to_pixels: each 16 by 16 tile composites its depth-sorted list of Gaussians front to back, in
batches, without the alpha and transmittance cut-offs.
"""

import torch

kwargs = {"tile_size": 16}


def reference(means, conics, colors, opacities, tile_offsets, flatten_ids, tile_size=16):
    th, tw = tile_offsets.shape
    bounds = tile_offsets.flatten().tolist() + [flatten_ids.numel()]
    image = colors.new_zeros(th * tile_size, tw * tile_size, colors.shape[1])
    centre = torch.arange(tile_size, dtype=means.dtype, device=means.device) + 0.5
    for t in range(th * tw):
        y0, x0 = t // tw * tile_size, t % tw * tile_size
        trans = means.new_ones(tile_size, tile_size)
        for g in flatten_ids[bounds[t] : bounds[t + 1]].tolist():
            dx, dy = means[g, 0] - (x0 + centre)[None], means[g, 1] - (y0 + centre)[:, None]
            sigma = 0.5 * (conics[g, 0] * dx * dx + conics[g, 2] * dy * dy) + conics[g, 1] * dx * dy
            alpha = (opacities[g] * torch.exp(-sigma)).clamp(max=0.999)
            image[y0 : y0 + tile_size, x0 : x0 + tile_size] += (alpha * trans)[..., None] * colors[g]
            trans = trans * (1 - alpha)
    return image


def ok(means, conics, colors, opacities, tile_offsets, flatten_ids, tile_size=16):
    n, c = colors.shape
    assert means.shape == (n, 2) and conics.shape == (n, 3) and opacities.shape == (n,)
    assert means.dtype == conics.dtype == colors.dtype == opacities.dtype == torch.float32
    assert tile_offsets.dtype == flatten_ids.dtype == torch.int32 and flatten_ids.dim() == 1
    th, tw = tile_offsets.shape
    dev = means.device
    start = tile_offsets.flatten().long()
    end = torch.cat([start[1:], start.new_tensor([flatten_ids.numel()])])
    tile, pix = torch.arange(th * tw, device=dev)[:, None, None], torch.arange(tile_size**2, device=dev)[:, None]
    px = (tile % tw * tile_size + pix % tile_size).float() + 0.5
    py = (tile // tw * tile_size + pix // tile_size).float() + 0.5
    trans = means.new_ones(th * tw, tile_size**2, 1)
    acc = means.new_zeros(th * tw, tile_size**2, c)
    for s in range(0, int((end - start).max()), 16):
        slot = start[:, None] + s + torch.arange(16, device=dev)
        live = slot < end[:, None]
        g = flatten_ids[torch.where(live, slot, 0)].long()
        dx, dy = means[g, 0][:, None] - px, means[g, 1][:, None] - py
        a, b, d = conics[g][:, None].unbind(-1)
        sigma = 0.5 * (a * dx * dx + d * dy * dy) + b * dx * dy
        alpha = torch.where(live[:, None], (opacities[g][:, None] * torch.exp(-sigma)).clamp(max=0.999), 0)
        run = torch.cat([trans, 1 - alpha], -1).cumprod(-1)
        acc = acc + (alpha * run[..., :-1]) @ torch.where(live[..., None], colors[g], 0)
        trans = run[..., -1:]
    return acc.view(th, tw, tile_size, tile_size, c).transpose(1, 2).reshape(th * tile_size, tw * tile_size, c)


def example():
    torch.manual_seed(0)
    root = torch.randn(32, 2, 2) * 2
    conics = torch.linalg.inv(root @ root.mT + 2 * torch.eye(2)).flatten(1)[:, [0, 1, 3]].contiguous()
    means = torch.rand(32, 2) * 32
    centres = torch.tensor([[8.0, 8], [24, 8], [8, 24], [24, 24]])
    hit = (means[None] - centres[:, None]).abs().amax(-1) < 16
    counts = hit.sum(1)
    return (
        means,
        conics,
        torch.rand(32, 3),
        torch.rand(32),
        (counts.cumsum(0) - counts).int().view(2, 2),
        hit.nonzero()[:, 1].int(),
    )
