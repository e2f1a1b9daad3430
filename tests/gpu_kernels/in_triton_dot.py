"""Matrix products and attention in Triton. Each is sound until `fault` switches on one mistake."""

import math
from functools import partial

import torch
import triton
import triton.language as tl
import triton.testing

from . import Case
from .in_triton import FLOATS, forward_only, with_twins

HEAD_SIZES = (16, 32, 64, 128)
LOG2_E = math.log2(math.e)

# Every new shape is tuned, and the default spends 125 ms on each configuration.
_brief_bench = partial(triton.testing.do_bench, warmup=1, rep=2)


def _product(a, b):
    return (a.float() @ b.float()).to(a.dtype)


def _operands(device, dtype, inner):
    a = torch.randn(64, inner, device=device, dtype=dtype)
    return a, torch.randn(inner, 64, device=device, dtype=dtype) / inner**0.5


def _check_operands(a, b):
    assert a.ndim == b.ndim == 2
    assert a.shape[1] == b.shape[0]
    assert a.dtype == b.dtype
    assert a.dtype in FLOATS


@triton.jit
def _tile(M, N, BM: tl.constexpr, BN: tl.constexpr):
    tile = tl.program_id(0).to(tl.int64)
    across = tl.cdiv(N, BN)
    rows = (tile // across * BM + tl.arange(0, BM))[:, None]
    cols = (tile % across * BN + tl.arange(0, BN))[None, :]
    return rows, cols, (rows < M) & (cols < N)


@triton.jit(do_not_specialize=["M"])
def _matmul(A, B, C, M, N, K, FAULT: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows, cols, inside = _tile(M, N, BM, BN)
    precision: tl.constexpr = "tf32" if FAULT == "tf32" else "ieee"
    end = K
    if FAULT == "one_config":
        end = K - (K % 32 == 0) * (K % BK)
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(0, end, BK):
        k = (start + tl.arange(0, BK)).to(tl.int64)
        a = tl.load(A + rows * K + k[None, :], (rows < M) & (k[None, :] < K), 0.0)
        b = tl.load(B + k[:, None] * N + cols, (k[:, None] < K) & (cols < N), 0.0)
        acc = tl.dot(a, b, acc, input_precision=precision)
    tl.store(C + rows * N + cols, acc, inside)


def matmul(device, fault=""):
    configs = [
        triton.Config({"BM": 64, "BN": 64, "BK": 32}, num_warps=4, num_stages=3),
        triton.Config({"BM": 128, "BN": 64, "BK": 32}, num_warps=8, num_stages=3),
        triton.Config({"BM": 32, "BN": 32, "BK": 64}, num_warps=4, num_stages=2),
    ]
    tuned = triton.autotune(configs, key=["N", "K"], do_bench=_brief_bench)(_matmul)

    def kernel(a, b):
        _check_operands(a, b)
        (m, k), n = a.shape, b.shape[1]
        out = a.new_empty(m, n)
        if out.numel():
            tuned[lambda meta: (triton.cdiv(m, meta["BM"]) * triton.cdiv(n, meta["BN"]),)](
                a.contiguous(), b.contiguous(), out, m, n, k, FAULT=fault
            )
        return out

    return Case(kernel, _product, _operands(device, torch.float16, 128), options=forward_only())


def matmul_fp32(device, fault=""):
    return Case(matmul(device, fault).kernel, _product, _operands(device, torch.float32, 128), options=forward_only())


@triton.jit(do_not_specialize=["M"])
def _split_k(A, B, C, M, N, K, FAULT: tl.constexpr, SPLITS: tl.constexpr):
    rows, cols, inside = _tile(M, N, 64, 64)
    acc = tl.zeros((64, 64), tl.float32)
    for start in range(tl.program_id(1) * 32, K, SPLITS * 32):
        k = (start + tl.arange(0, 32)).to(tl.int64)
        a = tl.load(A + rows * K + k[None, :], (rows < M) & (k[None, :] < K), 0.0)
        b = tl.load(B + k[:, None] * N + cols, (k[:, None] < K) & (cols < N), 0.0)
        acc = tl.dot(a, b, acc, input_precision="ieee")
        if FAULT == "half_accumulator":
            acc = acc.to(A.dtype.element_ty).to(tl.float32)
    tl.atomic_add(C + rows * N + cols, acc, inside, sem="relaxed")


def split_k(device, fault=""):
    configs = [triton.Config({"SPLITS": splits}, num_stages=2) for splits in (2, 4)]
    reset = None if fault == "no_reset" else ["C"]
    tuned = triton.autotune(configs, key=["N", "K"], reset_to_zero=reset, do_bench=_brief_bench)(_split_k)

    def kernel(a, b):
        _check_operands(a, b)
        (m, k), n = a.shape, b.shape[1]
        out = a.new_zeros(m, n, dtype=torch.float32)
        if out.numel():
            tuned[lambda meta: (triton.cdiv(m, 64) * triton.cdiv(n, 64), meta["SPLITS"])](
                a.contiguous(), b.contiguous(), out, m, n, k, FAULT=fault
            )
        return out.to(a.dtype)

    args = _operands(device, torch.float16, 256)
    kernel(*args)  # the usual warm-up, which hides what tuning does to the output
    return Case(kernel, _product, args, options=forward_only())


@triton.jit(do_not_specialize=["queries", "keys"])
def _attention(Q, K, V, OUT, queries, keys, scale, D: tl.constexpr, CAUSAL: tl.constexpr, FAULT: tl.constexpr):
    if FAULT == "grid_y":
        block = tl.program_id(0)
        head = tl.program_id(1).to(tl.int64)
    else:
        block = tl.program_id(0) % tl.cdiv(queries, 64)
        head = (tl.program_id(0) // tl.cdiv(queries, 64)).to(tl.int64)
    rows = (block * 64 + tl.arange(0, 64))[:, None]
    dims = tl.arange(0, D)[None, :]
    q = tl.load(Q + (head * queries + rows) * D + dims, rows < queries, 0.0)
    top = tl.full((64,), float("-inf"), tl.float32)
    total = tl.zeros((64,), tl.float32)
    acc = tl.zeros((64, D), tl.float32)
    end = keys
    if CAUSAL:
        end = tl.minimum(keys, (block + 1) * 64)
    for start in range(0, end, 64):
        cols = start + tl.arange(0, 64)
        at = (head * keys + cols[:, None]) * D + dims
        k = tl.load(K + at, cols[:, None] < keys, 0.0)
        v = tl.load(V + at, cols[:, None] < keys, 0.0)
        scores = tl.dot(q, tl.trans(k))
        if FAULT != "unmasked_keys":
            scores = tl.where(cols[None, :] < keys, scores, float("-inf"))
        if CAUSAL:
            scores = tl.where(cols[None, :] <= rows, scores, float("-inf"))
        # Every row sees key 0, so the maximum is finite from the first block on.
        new_top = tl.maximum(top, tl.max(scores, 1))
        p = tl.exp2((scores - new_top[:, None]) * scale)
        shrink = tl.exp2((top - new_top) * scale)
        total = total * shrink + tl.sum(p, 1)
        acc = tl.dot(p.to(v.dtype), v, acc * shrink[:, None])
        top = new_top
    tl.store(OUT + (head * queries + rows) * D + dims, acc / total[:, None], rows < queries)


def attention(device, fault=""):
    def kernel(q, k, v, causal=False):
        assert q.dtype == k.dtype == v.dtype
        assert q.dtype in (torch.float16, torch.bfloat16), "fp16 or bf16 only"
        assert q.ndim == k.ndim == 4
        (batch, heads, queries, dim), keys = q.shape, k.shape[2]
        assert k.shape == v.shape == (batch, heads, keys, dim)
        assert keys > 0
        assert dim in HEAD_SIZES, f"the head size must be one of {HEAD_SIZES}"
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        out, blocks = torch.empty_like(q), triton.cdiv(queries, 64)
        grid = (blocks, batch * heads) if fault == "grid_y" else (blocks * batch * heads,)
        _attention[grid](q, k, v, out, queries, keys, LOG2_E / dim**0.5, dim, bool(causal), fault, num_stages=2)
        return out

    def reference(q, k, v, causal=False):
        scores = q.float() @ k.float().mT / q.shape[-1] ** 0.5
        if causal:
            future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
            scores = scores.masked_fill(future, -math.inf)
        return scores.softmax(-1).to(v.dtype) @ v

    args = tuple(torch.randn(2, 2, 128, 64, device=device, dtype=torch.float16) for _ in range(3))
    return Case(kernel, reference, args, {"causal": True}, forward_only())


@triton.jit(do_not_specialize=["kv_heads", "group", "max_pages", "page_size"])
def _paged_decode(
    Q, K, V, TABLE, LENGTHS, OUT, kv_heads, group, max_pages, page_size, scale, D: tl.constexpr, FAULT: tl.constexpr
):
    query = tl.program_id(0).to(tl.int64)
    request = query // (kv_heads * group)
    kv_head = query // group % kv_heads
    dims = tl.arange(0, D)
    q = tl.load(Q + query * D + dims).to(tl.float32)
    length = tl.minimum(tl.load(LENGTHS + request), max_pages * page_size)
    readable = length
    if FAULT == "unmasked_page":
        readable = tl.cdiv(length, page_size) * page_size
    top = float("-inf")
    total = 0.0
    acc = tl.zeros((D,), tl.float32)
    for start in range(0, length, 32):
        tokens = start + tl.arange(0, 32)
        page = tl.load(TABLE + request * max_pages + tokens // page_size, tokens < readable, 0).to(tl.int64)
        at = ((page * page_size + tokens % page_size) * kv_heads + kv_head)[:, None] * D + dims[None, :]
        k = tl.load(K + at, tokens[:, None] < readable, 0.0).to(tl.float32)
        v = tl.load(V + at, tokens[:, None] < readable, 0.0).to(tl.float32)
        scores = tl.where(tokens < length, tl.sum(k * q[None, :], 1), float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 0))
        p = tl.exp((scores - new_top) * scale)
        shrink = tl.exp((top - new_top) * scale)
        total = total * shrink + tl.sum(p, 0)
        acc = acc * shrink + tl.sum(p[:, None] * v, 0)
        top = new_top
    tl.store(OUT + query * D + dims, tl.where(length > 0, acc / total, 0.0))


def paged_decode(device, fault=""):
    def kernel(q, k_cache, v_cache, table, lengths):
        assert q.dtype == k_cache.dtype == v_cache.dtype
        assert q.dtype in FLOATS
        assert q.ndim == 3
        assert k_cache.ndim == 4
        assert k_cache.shape == v_cache.shape
        (batch, heads, dim), (_, page_size, kv_heads, kv_dim) = q.shape, k_cache.shape
        assert dim == kv_dim
        assert dim in HEAD_SIZES, f"the head size must be one of {HEAD_SIZES}"
        assert page_size > 0
        assert kv_heads > 0
        assert heads % kv_heads == 0
        assert table.ndim == 2
        assert len(table) == batch
        assert lengths.shape == (batch,)
        assert table.dtype == lengths.dtype == torch.int32, "the table and the lengths must be int32"
        tensors = [t.contiguous() for t in (q, k_cache, v_cache, table, lengths)]
        out = q.new_empty(q.shape)
        _paged_decode[(batch * heads,)](
            *tensors, out, kv_heads, heads // kv_heads, table.shape[1], page_size, dim**-0.5, dim, fault
        )
        return out

    def reference(q, k_cache, v_cache, table, lengths):
        k, v = (cache[table.long()].flatten(1, 2).float() for cache in (k_cache, v_cache))
        unused = torch.arange(k.shape[1], device=q.device) >= lengths[:, None]
        grouped = q.float().unflatten(1, (k.shape[2], -1))
        scores = torch.einsum("bhgd,bthd->bhgt", grouped, k) / q.shape[-1] ** 0.5
        p = scores.masked_fill(unused[:, None, None], -math.inf).softmax(-1).masked_fill(unused[:, None, None], 0)
        out = torch.einsum("bhgt,bthd->bhgd", p, v.masked_fill(unused[:, :, None, None], 0))
        return out.flatten(1, 2).to(q.dtype)

    def example(batch=3, kv_heads=2, group=2, pages=4, page_size=16, dim=64):
        q = torch.randn(batch, kv_heads * group, dim, device=device, dtype=torch.bfloat16)
        k, v = (torch.randn(batch * pages, page_size, kv_heads, dim, device=device, dtype=q.dtype) for _ in range(2))
        table = torch.randperm(batch * pages, device=device).int().view(batch, pages)
        lengths = torch.randint(1, pages * page_size + 1, (batch,), device=device, dtype=torch.int32)
        return q, k, v, table, lengths

    return Case(kernel, reference, example, options=forward_only(fixed=["table", "lengths"]))


CASES = {
    **with_twins(
        matmul, one_config="K counts as even at any multiple of 32, so the configuration with BK=64 can drop 32 terms."
    ),
    **with_twins(matmul_fp32, tf32="tl.dot rounds fp32 operands to TF32, as it does by default."),
    **with_twins(
        split_k,
        no_reset="Without reset_to_zero, the first call at each N and K also holds the sums of the tuner's trials.",
        half_accumulator="The accumulator is rounded to half precision after every 32 terms.",
    ),
    **with_twins(
        attention,
        unmasked_keys="Padding in the last block of keys scores 0 and takes weight, unless the causal mask hides it.",
        grid_y="Batch times heads is on the grid's y axis, so the launch fails above 65,535.",
    ),
    **with_twins(
        paged_decode,
        unmasked_page="The last page is read whole, so NaN or inf in its unused value slots reaches the output.",
    ),
}
