"""ggml-org/llama.cpp#8311: the stream-k quantised matmul rounds the borders between workers as if every row held a
whole number of 128-value iterations. When it does not, a worker's last iteration runs into its neighbour's share.

Chosen: 8-bit weights in blocks of 32, unquantised activations, 64 x 64 tiles, 10 workers, and nothing added by reads
past the end of a row.
"""

import torch

from tests.reported.comparing import outputs_agree

QK, PER_ITERATION, TILE, WORKERS = 32, 4, 64, 10


def reference(x, quants, scales):
    return x @ (quants.to(x.dtype) * scales.to(x.dtype).repeat_interleave(QK, -1)).T


def _kernel(x, quants, scales, fixed):
    (m, k), n = x.shape, quants.shape[0]
    assert k > 0 and k % QK == 0 and quants.shape[1] == k
    per_row = k // QK
    tiles = [(slice(i, i + TILE), slice(j, j + TILE)) for i in range(0, m, TILE) for j in range(0, n, TILE)]
    weight = quants.float() * scales.float().repeat_interleave(QK, -1)

    def border(worker):
        at = worker * per_row * len(tiles) // WORKERS
        return at - (at % per_row if fixed else at) % PER_ITERATION

    acc = torch.zeros(m, n)
    for worker in range(WORKERS):
        at, stop = border(worker), border(worker + 1)
        while at < stop:
            tile, first = divmod(at, per_row)
            last = min(per_row, first + stop - at)
            rows, cols = tiles[tile]
            for block in range(first, last, PER_ITERATION):
                span = slice(block * QK, (block + PER_ITERATION) * QK)
                acc[rows, cols] += x[rows, span].float() @ weight[cols, span].T
            at += last - first
    return acc.to(x.dtype)


def bad(x, quants, scales):
    return _kernel(x, quants, scales, fixed=False)


def ok(x, quants, scales):
    return _kernel(x, quants, scales, fixed=True)


def _inputs(m, n, k):
    torch.manual_seed(0)
    blocks = torch.randn(n, k // QK, QK)
    scales = blocks.abs().amax(-1) / 127
    return torch.randn(m, k), (blocks / scales[..., None]).round().to(torch.int8).view(n, k), scales.half()


def example():
    return _inputs(16, 128, 256)


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-3)
    args = _inputs(16, 256, 11 * 64)
    assert not outputs_agree(reference, bad, args, 1e-3)
    assert outputs_agree(reference, ok, args, 1e-3)
