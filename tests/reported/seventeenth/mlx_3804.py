"""ml-explore/mlx#3804: the floating-point quantised matrix-vector product was off by a factor of hundreds when the
weight had fewer than eight rows. In the branch for that case, the loop over full blocks multiplied by the scale's raw
byte instead of decoding it, while the loop for the remainder decoded it.

Chosen: rests on the report's text alone, which quotes the faulty and the corrected line. mxfp4 only, packed in bytes.
Blocks hold 256 values, and the last block always counts as the remainder. More than one input row takes a plain matmul.
"""

import torch

from tests.reported.comparing import is_near

GROUP, BLOCK, OUTPUT_TILE = 32, 256, 8


def _unpack(packed):
    """Decode two e2m1 values from each byte, low nibble first."""
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32)
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()
    return torch.cat([levels, -levels])[codes]


def _e8m0(byte):
    return torch.exp2(byte.float() - 127).masked_fill(byte == 255, float("nan"))


def reference(x, w, scales):
    return (x.float() @ (_unpack(w) * _e8m0(scales).repeat_interleave(GROUP, -1)).T).to(x.dtype)


def _partial(x, w, scales, start, stop, decode):
    factors = decode(scales[:, start // GROUP : stop // GROUP]).repeat_interleave(GROUP, -1)
    return x[:, start:stop].float() @ (_unpack(w[:, start // 2 : stop // 2]) * factors).T


def _matmul(x, w, scales, fixed):
    if x.dim() != 2 or w.dim() != 2 or w.dtype != torch.uint8 or scales.dtype != torch.uint8:
        raise ValueError("expected a matrix, packed weights and scale bytes")
    k = x.shape[1]
    if not x.is_floating_point() or k % GROUP or w.shape[1] * 2 != k or scales.shape != (len(w), k // GROUP):
        raise ValueError("the weights and scales do not match the input")
    if len(x) != 1:
        return _partial(x, w, scales, 0, k, _e8m0).to(x.dtype)
    full_block_scale = torch.Tensor.float if len(w) < OUTPUT_TILE and not fixed else _e8m0
    acc, start = torch.zeros(1, len(w)), 0
    while start + BLOCK < k:
        acc += _partial(x, w, scales, start, start + BLOCK, full_block_scale)
        start += BLOCK
    return (acc + _partial(x, w, scales, start, k, _e8m0)).to(x.dtype)


def bad(x, w, scales):
    return _matmul(x, w, scales, False)


def ok(x, w, scales):
    return _matmul(x, w, scales, True)


def _inputs(n, k):
    w = torch.randint(256, (n, k // 2), dtype=torch.uint8)
    return torch.randn(1, k, dtype=torch.bfloat16), w, torch.randint(125, 128, (n, k // GROUP), dtype=torch.uint8)


def example():
    torch.manual_seed(0)
    return _inputs(64, 512)


def trigger():
    args, narrow = example(), _inputs(5, 512)
    for case in (args, narrow):
        assert is_near(ok(*case), reference(*case), 1e-2)
    assert not is_near(bad(*narrow), reference(*narrow), 1.0)
