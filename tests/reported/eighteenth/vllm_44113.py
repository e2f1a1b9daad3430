"""vllm-project/vllm#44113: the Marlin FP8 linear gave wrong products for square layers. The weight arrives as (N, K)
and the GEMM wants (K, N). The preparation step transposed it only if its shape was not already (K, N), a test that
cannot tell the two layouts apart when N equals K.

Chosen: weight preparation and GEMM are one call; scales are per output channel; both sizes are multiples of 64; the
fixed version always transposes. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

TILE_K = 64


def reference(x, weight, scale):
    return (x.float() @ (weight.float() * scale.float()[:, None]).T).to(x.dtype)


def _linear(x, weight, scale, fixed):
    assert x.dim() == 2 and weight.dim() == 2
    n, k = weight.shape
    assert x.shape[1] == k and scale.shape == (n,) and n % 64 == 0 and k % TILE_K == 0
    if fixed or tuple(weight.shape) != (k, n):
        weight = weight.T
    packed = weight.float().reshape(k // TILE_K, TILE_K, n)
    acc = torch.zeros(x.shape[0], n)
    for i, tile in enumerate(packed):
        acc += x[:, i * TILE_K : (i + 1) * TILE_K].float() @ tile
    return (acc * scale.float()).to(x.dtype)


def bad(x, weight, scale):
    return _linear(x, weight, scale, False)


def ok(x, weight, scale):
    return _linear(x, weight, scale, True)


def _inputs(n, k):
    torch.manual_seed(0)
    dense = torch.randn(n, k) * k**-0.5
    scale = dense.abs().amax(1) / 448
    return torch.randn(16, k).half(), (dense / scale[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def example():
    return _inputs(256, 128)


def trigger():
    assert relative_error(ok(*example()), reference(*example())) < 2e-3
    args = _inputs(256, 256)
    assert relative_error(ok(*args), reference(*args)) < 2e-3
    assert relative_error(bad(*args), reference(*args)) > 0.5
