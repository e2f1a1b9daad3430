"""fla-org/flash-linear-attention#707: for packed sequences, the backward of the compression branch of native sparse
attention spaced the partial dk of its value tiles by the blocks of the current sequence and not of all sequences. With
values wider than 128, the second tile's part lands on other sequences' rows. The fix passes the total.

Chosen: tiles are stored in order and unwritten memory is zero. Each tile subtracts only its own share of the softmax's
correction term, without which the fixed kernel would not be right. The cause is read from the title and the diff.
"""

import torch

from tests.reported.comparing import relative_error, with_gradients

TILE = 128


def _sequences(cu_seqlens, block):
    """The tokens and the compressed rows of each sequence."""
    first = 0
    for start, end in zip(cu_seqlens[:-1].tolist(), cu_seqlens[1:].tolist(), strict=True):
        count = -(-(end - start) // block)
        yield slice(start, end), slice(first, first + count)
        first += count


def _probabilities(q, k, block):
    """[kv heads, group, tokens, blocks]. A token sees the blocks that are complete, which may be none."""
    scores = torch.einsum("thgd,chd->hgtc", q.unflatten(1, (k.shape[1], -1)), k) * q.shape[2] ** -0.5
    seen = torch.arange(len(k)) < (torch.arange(len(q))[:, None] + 1) // block
    return scores.masked_fill(~seen, torch.finfo(scores.dtype).min).softmax(-1) * seen


def reference(q, k, v, cu_seqlens, block):
    """q is [tokens, heads, dim]. k and v have one row for each block of each sequence, and fewer heads."""
    wide, out = torch.promote_types(q.dtype, torch.float32), []
    for tokens, rows in _sequences(cu_seqlens, block):
        p = _probabilities(q[tokens].to(wide), k[rows].to(wide), block)
        out.append(torch.einsum("hgtc,chv->thgv", p, v[rows].to(wide)).flatten(1, 2))
    return torch.cat(out).to(q.dtype)


class _Compression(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, cu_seqlens, block, fixed):
        assert k.shape[:2] == v.shape[:2] and q.shape[1] % k.shape[1] == 0 and q.shape[2] == k.shape[2]
        ctx.save_for_backward(q, k, v)
        ctx.sequences, ctx.block, ctx.fixed, out = list(_sequences(cu_seqlens, block)), block, fixed, []
        for tokens, rows in ctx.sequences:
            p = _probabilities(q[tokens].float(), k[rows].float(), block)
            out.append(torch.cat([torch.einsum("hgtc,chv->thgv", p, t) for t in v[rows].float().split(TILE, -1)], -1))
        return torch.cat(out).flatten(1, 2).to(q.dtype)

    @staticmethod
    def backward(ctx, do):
        q, k, v = (t.float() for t in ctx.saved_tensors)
        groups, tiles = (k.shape[1], -1), -(-v.shape[2] // TILE)
        dq, dk, dv = torch.zeros_like(q), k.new_zeros(tiles * len(k), *k.shape[1:]), torch.zeros_like(v)
        for tile in range(tiles):
            cols = slice(tile * TILE, (tile + 1) * TILE)
            for tokens, rows in ctx.sequences:
                p, grad = (
                    _probabilities(q[tokens], k[rows], ctx.block),
                    do[tokens, :, cols].float().unflatten(1, groups),
                )
                dp = torch.einsum("thgv,chv->hgtc", grad, v[rows, :, cols])
                ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * q.shape[2] ** -0.5
                dq[tokens] += torch.einsum("hgtc,chd->thgd", ds, k[rows]).flatten(1, 2)
                dv[rows, :, cols] = torch.einsum("hgtc,thgv->chv", p, grad)
                shift = tile * (len(k) if ctx.fixed else rows.stop - rows.start)
                part = torch.einsum("hgtc,thgd->chd", ds, q[tokens].unflatten(1, groups))
                dk[shift + rows.start : shift + rows.stop] = part
        return *(each.to(do.dtype) for each in (dq, dk.view(tiles, *k.shape).sum(0), dv)), None, None, None


def bad(q, k, v, cu_seqlens, block):
    return _Compression.apply(q, k, v, cu_seqlens, block, False)


def ok(q, k, v, cu_seqlens, block):
    return _Compression.apply(q, k, v, cu_seqlens, block, True)


def _inputs(dim):
    torch.manual_seed(0)
    q, k, v = (torch.randn(shape, requires_grad=True) for shape in ((224, 16, dim), (7, 1, dim), (7, 1, dim)))
    return q, k, v, torch.tensor([0, 96, 224], dtype=torch.int32), 32


def example():
    return _inputs(64)


def trigger():
    wide = _inputs(256)
    for args in (example(), wide):
        assert relative_error(with_gradients(ok, args), with_gradients(reference, args)) < 1e-4
    assert relative_error(with_gradients(bad, wide), with_gradients(reference, wide)) > 0.05
