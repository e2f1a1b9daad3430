"""fla-org/flash-linear-attention#690: the backward of the compression branch of native sparse attention splits the
value dimension into tiles of 128. It placed each tile's partial dk by the number of tokens in place of compressed
blocks, and shifted dv likewise although dv has no such axis. Every tile after the first missed its place. The fix
corrects both.

Chosen: stores beyond a buffer are lost and unwritten memory is zero. Each tile subtracts only its own share of the
softmax's correction term, without which the fixed kernel would not be right. The cause is read from the title and the
diff.
"""

import torch

from tests.reported.comparing import relative_error, with_gradients

TILE = 128


def _probabilities(q, k, block):
    """[batch, kv heads, group, tokens, blocks]. A token sees the blocks that are complete, which may be none."""
    scores = torch.einsum("bthgd,bchd->bhgtc", q.unflatten(2, (k.shape[2], -1)), k) * q.shape[3] ** -0.5
    seen = torch.arange(k.shape[1]) < (torch.arange(q.shape[1])[:, None] + 1) // block
    return scores.masked_fill(~seen, torch.finfo(scores.dtype).min).softmax(-1) * seen


def reference(q, k, v, block):
    """q is [batch, tokens, heads, dim]. k and v have one row for each block of tokens, and fewer heads."""
    wide = torch.promote_types(q.dtype, torch.float32)
    p = _probabilities(q.to(wide), k.to(wide), block)
    return torch.einsum("bhgtc,bchv->bthgv", p, v.to(wide)).flatten(2, 3).to(q.dtype)


class _Compression(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, block, fixed):
        assert k.shape[:3] == v.shape[:3] and k.shape[:2] == (len(q), -(-q.shape[1] // block))
        assert q.shape[2] % k.shape[2] == 0 and q.shape[3] == k.shape[3]
        ctx.save_for_backward(q, k, v)
        ctx.block, ctx.fixed = block, fixed
        p = _probabilities(q.float(), k.float(), block)
        tiles = [torch.einsum("bhgtc,bchv->bthgv", p, tile) for tile in v.float().split(TILE, -1)]
        return torch.cat(tiles, -1).flatten(2, 3).to(q.dtype)

    @staticmethod
    def backward(ctx, do):
        q, k, v = (t.float() for t in ctx.saved_tensors)
        p, groups = _probabilities(q, k, ctx.block), (k.shape[2], -1)
        q, grad = q.unflatten(2, groups), do.float().unflatten(2, groups)
        rows, tiles = len(k) * k.shape[1], -(-v.shape[3] // TILE)
        dq, dk, dv = torch.zeros_like(q), k.new_zeros(tiles * rows, *k.shape[2:]), v.new_zeros(rows, *v.shape[2:])
        for tile in range(tiles):
            cols = slice(tile * TILE, (tile + 1) * TILE)
            dp = torch.einsum("bthgv,bchv->bhgtc", grad[..., cols], v[..., cols])
            ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * q.shape[4] ** -0.5
            dq += torch.einsum("bhgtc,bchd->bthgd", ds, k)
            shift = tile * (rows if ctx.fixed else len(q) * q.shape[1])
            _store(dk, shift, torch.einsum("bhgtc,bthgd->bchd", ds, q))
            _store(dv[..., cols], 0 if ctx.fixed else shift, torch.einsum("bhgtc,bthgv->bchv", p, grad[..., cols]))
        grads = dq.flatten(2, 3), dk.view(tiles, *k.shape).sum(0), dv.view(v.shape)
        return *(each.to(do.dtype) for each in grads), None, None


def _store(buffer, first, values):
    target = buffer[first : first + values.shape[0] * values.shape[1]]
    target.copy_(values.flatten(0, 1)[: len(target)])


def bad(q, k, v, block):
    return _Compression.apply(q, k, v, block, False)


def ok(q, k, v, block):
    return _Compression.apply(q, k, v, block, True)


def _inputs(dim):
    torch.manual_seed(0)
    shapes = (2, 128, 16, dim), (2, 4, 1, dim), (2, 4, 1, dim)
    return *(torch.randn(shape, requires_grad=True) for shape in shapes), 32


def example():
    return _inputs(64)


def trigger():
    wide = _inputs(256)
    for args in (example(), wide):
        assert relative_error(with_gradients(ok, args), with_gradients(reference, args)) < 1e-4
    assert relative_error(with_gradients(bad, wide), with_gradients(reference, wide)) > 0.05
