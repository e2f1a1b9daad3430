"""vllm-project/vllm#17091 (for #16658): the in-place rotary kernel does not follow every stride of the query and the
key, so it rotates the wrong elements of a slice such as the rotary part of an MLA query.

Chosen: from the report's text alone; the kernel follows the token stride and takes the heads of a token to be packed;
NeoX pairing; the fix rotates contiguous copies and writes them back.
"""

import torch

in_place = ("query", "key")


def reference(positions, query, key, cos_sin_cache):
    cos, sin = cos_sin_cache[positions, None].chunk(2, -1)
    width = cos_sin_cache.shape[1]
    for x in (query, key):
        a, b = x[..., :width].chunk(2, -1)
        x[..., :width] = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
    return query, key


def _rotate(x, angles):
    half = angles.shape[1] // 2
    heads = x.as_strided(x.shape, (x.stride(0), x.shape[2], 1))
    cos, sin = angles[:, None, :half], angles[:, None, half:]
    a, b = heads[..., :half].float(), heads[..., half : 2 * half].float()
    heads[..., : 2 * half] = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
    return x


def _kernel(positions, query, key, cos_sin_cache, fixed):
    assert query.dim() == key.dim() == 3 and positions.shape == query.shape[:1] == key.shape[:1]
    assert query.shape[2] == key.shape[2] >= cos_sin_cache.shape[1] and cos_sin_cache.shape[1] % 2 == 0
    angles = cos_sin_cache[positions].float()
    for x in (query, key):
        if fixed and not x.is_contiguous():
            x.copy_(_rotate(x.contiguous(), angles))
        else:
            _rotate(x, angles)
    return query, key


def bad(positions, query, key, cos_sin_cache):
    return _kernel(positions, query, key, cos_sin_cache, fixed=False)


def ok(positions, query, key, cos_sin_cache):
    return _kernel(positions, query, key, cos_sin_cache, fixed=True)


def example():
    torch.manual_seed(0)
    angles = torch.outer(torch.arange(128.0), 10000 ** -(torch.arange(32) / 32))
    cache = torch.cat([angles.cos(), angles.sin()], -1).half()
    return torch.randint(128, (11,)), torch.randn(11, 8, 64).half(), torch.randn(11, 2, 64).half(), cache


def _right(kernel, args):
    want = reference(*(a.double() if a.is_floating_point() else a for a in args))
    return all(torch.allclose(a.double(), b, rtol=2e-3, atol=2e-3) for a, b in zip(kernel(*args), want))


def trigger():
    def sliced():  # the last 64 features of each head
        positions, _, key, cache = example()
        return positions, torch.randn(11, 8, 192).half()[..., 128:], key, cache

    assert _right(ok, example())
    assert _right(ok, sliced())
    assert not _right(bad, sliced())
