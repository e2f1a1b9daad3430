"""fla-org/flash-linear-attention#794: the gated delta rule's fused kernel that builds and inverts the key-key matrix
masked only its diagonal sub-blocks. In a last, partial chunk the gate of a padding row loads as zero, its exponential
against a strongly decayed column overflows, zero times infinity is NaN, and the block products carry that NaN into
real rows. The fix masks the decay of every sub-block.

Chosen: fixed-length batches; the running sum of the log gates within a chunk, a separate kernel upstream, is done
here; a triangular solve stands for the forward substitution in a diagonal sub-block.
"""

import torch

from tests.reported.comparing import relative_error

CHUNK, SUB = 64, 16


def reference(k, g, beta):
    out = []
    for keys, gates, b in zip(*(t.float().transpose(1, 2).split(CHUNK, 2) for t in (k, g, beta))):
        n, total = keys.shape[2], gates.cumsum(-1)
        decay = (total[..., None] - total[..., None, :]).tril(-1).exp()
        a = (keys @ keys.mT * decay * b[..., None]).tril(-1)
        inverse = torch.linalg.solve_triangular(a + torch.eye(n), torch.eye(n), upper=False)
        out.append(torch.nn.functional.pad(inverse, (0, CHUNK - n)))
    return torch.cat(out, 2).transpose(1, 2).contiguous().to(k.dtype)


def _chunks(x):
    x = x.float().transpose(1, 2)
    padding = x.new_zeros(*x.shape[:2], -x.shape[2] % CHUNK, *x.shape[3:])
    return torch.cat([x, padding], 2).unflatten(2, (-1, CHUNK))


def _kernel(k, g, beta, fixed):
    assert k.dim() == 4 and g.shape == beta.shape == k.shape[:3]
    keys, b, lane = _chunks(k), _chunks(beta), torch.arange(CHUNK)
    real = torch.arange(keys.shape[2] * CHUNK).view(-1, CHUNK) < k.shape[1]
    total = _chunks(g).cumsum(-1).masked_fill(~real, 0)
    keep = (lane[:, None] > lane) & real[:, :, None] & real[:, None, :]
    dots, decay = keys @ keys.mT, (total[..., None] - total[..., None, :]).exp()
    if fixed:
        a = dots * torch.where(keep, decay, 0.0)
    else:
        a = torch.where(keep | (lane[:, None] // SUB > lane // SUB), dots * decay, 0.0)
    a, eye, rows = a * b[..., None], torch.eye(SUB), []
    for start in range(0, CHUNK, SUB):
        band = a[..., start : start + SUB, :]
        own = torch.linalg.solve_triangular(band[..., start : start + SUB] + eye, eye, upper=False)
        left = [-own @ (band[..., :start] @ torch.cat(rows, -2)[..., :start])] if rows else []
        rows.append(torch.nn.functional.pad(torch.cat([*left, own], -1), (0, CHUNK - start - SUB)))
    return torch.cat(rows, -2).flatten(2, 3)[:, :, : k.shape[1]].transpose(1, 2).contiguous().to(k.dtype)


def bad(k, g, beta):
    return _kernel(k, g, beta, False)


def ok(k, g, beta):
    return _kernel(k, g, beta, True)


def example():
    torch.manual_seed(0)
    k = torch.nn.functional.normalize(torch.randn(2, 100, 2, 64), dim=-1).half()
    return k, torch.nn.functional.logsigmoid(torch.rand(2, 100, 2)), torch.rand(2, 100, 2).sigmoid().half()


def trigger():
    k, g, beta = example()
    assert relative_error(ok(k, g, beta), reference(k, g, beta)) < 2e-3
    assert relative_error(ok(k, g * 10, beta), reference(k, g * 10, beta)) < 2e-3
    assert relative_error(bad(k, g * 10, beta), reference(k, g * 10, beta)) > 0.5
