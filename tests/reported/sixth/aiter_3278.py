"""ROCm/aiter#3278: the mHC reduction loads a power-of-two number of split-K sums of squares and masks only the rows,
so with any other number of splits it adds memory from past the buffer to the RMS.

Chosen: only the post-stream coefficients; 256 channels a split; the memory past the buffer is the unwritten tail
of a torch.empty.
"""

import torch

BLOCK_C = 256


def reference(x, phi, bias, alpha=1.0, eps=1e-6):
    flat = x.flatten(1)
    return 2 * torch.sigmoid((flat.square().mean(1, keepdim=True) + eps).rsqrt() * alpha * (flat @ phi) + bias)


def _kernel(x, phi, bias, alpha, eps, fixed):
    rows, streams, channels = x.shape
    assert streams * channels > 0 and phi.shape == (streams * channels, streams) and bias.shape == (streams,)
    acc = torch.promote_types(x.dtype, torch.float32)
    splits = -(-channels // BLOCK_C)
    lanes = 1 << (splits - 1).bit_length()
    dots, squares = x.new_empty(splits, rows, streams, dtype=acc), x.new_empty(lanes, rows, dtype=acc)
    weights = phi.to(acc).reshape(streams, channels, streams)
    for split, (tile, weight) in enumerate(zip(x.to(acc).split(BLOCK_C, 2), weights.split(BLOCK_C, 1))):
        dots[split] = tile.flatten(1) @ weight.flatten(0, 1)
        squares[split] = tile.square().sum((1, 2))
    if fixed:
        squares = torch.where(torch.arange(lanes, device=x.device)[:, None] < splits, squares, 0)
    inverse_rms = (squares.sum(0) / (streams * channels) + eps).rsqrt()
    return (2 * torch.sigmoid(inverse_rms[:, None] * alpha * dots.sum(0) + bias)).to(x.dtype)


def bad(x, phi, bias, alpha=1.0, eps=1e-6):
    return _kernel(x, phi, bias, alpha, eps, False)


def ok(x, phi, bias, alpha=1.0, eps=1e-6):
    return _kernel(x, phi, bias, alpha, eps, True)


def _inputs(rows, channels):
    phi = torch.randn(4 * channels, 4) / (4 * channels) ** 0.5
    return torch.randn(rows, 4, channels).bfloat16(), phi.bfloat16(), torch.randn(4).bfloat16()


def example():
    return _inputs(32, 1024)


def _on_dirty_memory(fn, *args):
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)  # torch.empty then fills with NaN
    try:
        return fn(*args)
    finally:
        torch.use_deterministic_algorithms(before)


def trigger():
    torch.manual_seed(0)
    uneven = _inputs(4, 7168)
    for fn, args, right in ((ok, example(), True), (ok, uneven, True), (bad, uneven, False)):
        want = reference(*(a.double() for a in args))
        assert torch.allclose(_on_dirty_memory(fn, *args).double(), want, rtol=1e-2) == right
