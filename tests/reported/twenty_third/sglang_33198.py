"""sgl-project/sglang#33198: once the audio encoder's attention went through VisionAttention, its causal flag never
reached the backend, and its window did only in layers with attention sinks. Frames saw the future and the whole past.
The fix passes both on.

Chosen: one clip, no sinks, an online softmax over tiles of 64 keys. The example has VisionAttention's defaults, neither
causal nor windowed. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

TILE = 64


def _visible(queries, keys, causal, left, right):
    ahead = keys - queries[:, None]
    return ((ahead <= 0) | (not causal)) & ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))


def reference(q, k, v, causal, window_left, window_right):
    """q, k and v are [heads, frames, dim]. A side of the window that is -1 has no bound."""
    frames = torch.arange(q.shape[1])
    scores = q.float() @ k.float().mT * q.shape[2] ** -0.5
    scores = scores.masked_fill(~_visible(frames, frames, causal, window_left, window_right), -torch.inf)
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


def _backend(q, k, v, causal=False, left=-1, right=-1):
    assert q.ndim == 3 and q.shape == k.shape == v.shape
    frames = torch.arange(q.shape[1])
    top = torch.full((*q.shape[:2], 1), torch.finfo(torch.float32).min)
    total, acc = torch.zeros_like(top), torch.zeros(q.shape)
    for keys in frames.split(TILE):
        scores = q.float() @ k[:, keys].float().mT * q.shape[2] ** -0.5
        scores = scores.masked_fill(~_visible(frames, keys, causal, left, right), -torch.inf)
        old, top = top, torch.maximum(top, scores.amax(-1, keepdim=True))
        p, shrink = (scores - top).exp(), (old - top).exp()
        total, acc = total * shrink + p.sum(-1, keepdim=True), acc * shrink + p @ v[:, keys].float()
    return (acc / total).to(q.dtype)


def bad(q, k, v, causal, window_left, window_right):
    return _backend(q, k, v)


def ok(q, k, v, causal, window_left, window_right):
    return _backend(q, k, v, causal, window_left, window_right)


def example():
    torch.manual_seed(0)
    return *(torch.randn(4, 192, 64).bfloat16() for _ in range(3)), False, -1, -1


def trigger():
    audio = (*example()[:3], True, 128, 0)
    for args in (example(), audio):
        assert relative_error(ok(*args), reference(*args)) < 0.01
    assert relative_error(bad(*audio), reference(*audio)) > 0.05
