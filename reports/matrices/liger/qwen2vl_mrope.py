"""Qwen2-VL's RoPE, whose angles come in three sections: of time, height and width."""

import torch

fixed = ["cos", "sin"]


def reference(query, key, cos, sin, sections):
    cos, sin = (
        torch.cat([part[index % 3] for index, part in enumerate(table.split([*sections] * 2, -1))], -1)[:, None]
        for table in (cos, sin)
    )
    half = query.shape[-1] // 2
    return tuple(x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin for x in (query, key))


def example(rows=2, width=6):
    """`rows` counts the positions, and `width` the angles of the last section."""
    angles = 6 * torch.rand(3, 2, rows, 5 + width).repeat(1, 1, 1, 2)
    query, key = (torch.randn(2, heads, rows, angles.shape[-1], requires_grad=True) for heads in (3, 1))
    return query, key, angles.cos(), angles.sin(), (2, 3, width)
