"""Elementwise and row-wise Triton kernels. Each is sound until `fault` switches on one mistake."""

from dataclasses import replace
from functools import cache, partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from . import Case

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
MAX_WIDTH = 16384  # a row has to fit in one program's registers


def with_twins(build, **faults):
    """The sound case of `build(device, fault)`, and a twin for each fault."""

    def twin(fault, device):
        return replace(build(device, fault), fault=faults[fault])

    return {build.__name__: build} | {f"{build.__name__}_{fault}": partial(twin, fault) for fault in faults}


def forward_only(**options):
    return {"skip": ["backward"], **options}


def _row_launch(width):
    block = triton.next_power_of_2(width)
    return {"BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


@triton.jit
def _gelu_gate(x):
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
    return tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit
def _geglu_forward(GATE, UP, OUT, n, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(GATE + at, at < n, 0.0).to(tl.float32)
    up = tl.load(UP + at, at < n, 0.0).to(tl.float32)
    out = gate * _gelu_gate(gate) * up
    if FAULT == "unmasked_store":
        tl.store(OUT + at, out)
    else:
        tl.store(OUT + at, out, at < n)


@triton.jit
def _geglu_backward(GATE, UP, DOUT, DGATE, DUP, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(GATE + at, at < n, 0.0).to(tl.float32)
    up = tl.load(UP + at, at < n, 0.0).to(tl.float32)
    dout = tl.load(DOUT + at, at < n, 0.0).to(tl.float32)
    s = _gelu_gate(gate)
    slope = s + gate * s * (1 - s) * 1.5957691216057308 * (1 + 0.134145 * gate * gate)
    tl.store(DGATE + at, dout * up * slope, at < n)
    tl.store(DUP + at, dout * (gate * s), at < n)


def geglu(device, fault=""):
    class GEGLU(torch.autograd.Function):
        @staticmethod
        def forward(ctx, gate, up):
            out, n = torch.empty_like(gate), gate.numel()
            _geglu_forward[(triton.cdiv(n, 1024),)](gate, up, out, n, BLOCK=1024, FAULT=fault)
            ctx.save_for_backward(gate, up)
            return out

        @staticmethod
        @once_differentiable
        def backward(ctx, dout):
            gate, up = ctx.saved_tensors
            if fault != "gradient_stride":
                dout = dout.contiguous()
            dgate, dup, n = torch.empty_like(gate), torch.empty_like(up), gate.numel()
            _geglu_backward[(triton.cdiv(n, 1024),)](gate, up, dout, dgate, dup, n, BLOCK=1024)
            return dgate, dup

    def kernel(gate, up):
        assert gate.shape == up.shape
        assert gate.dtype == up.dtype
        assert gate.dtype in FLOATS
        return GEGLU.apply(gate.contiguous(), up.contiguous())

    def reference(gate, up):
        return F.gelu(gate, approximate="tanh") * up

    args = tuple(torch.randn(16, 128, device=device, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    return Case(kernel, reference, args)


@triton.jit
def _softmax(X, OUT, row_stride, width, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    padding: tl.constexpr = 0.0 if FAULT == "zero_padding" else float("-inf")
    x = tl.load(X + row * row_stride + cols, cols < width, padding).to(tl.float32)
    e = tl.where(cols < width, tl.exp(x - tl.max(x, 0)), 0.0)
    tl.store(OUT + row * width + cols, e / tl.sum(e, 0), cols < width)


def softmax(device, fault=""):
    def kernel(x):
        assert x.dtype in FLOATS
        assert x.ndim >= 1
        width = x.shape[-1]
        assert 0 < width <= MAX_WIDTH, f"the width must be from 1 to {MAX_WIDTH}"
        rows = x.reshape(-1, width)
        if rows.stride(1) != 1:
            rows = rows.contiguous()
        out = x.new_empty(x.shape)
        _softmax[(len(rows),)](rows, out, rows.stride(0), width, FAULT=fault, **_row_launch(width))
        return out

    def reference(x):
        return torch.softmax(x, -1)

    return Case(kernel, reference, (torch.randn(16, 100, device=device, dtype=torch.float16),), options=forward_only())


@triton.jit
def _cross_entropy_forward(LOGITS, LABELS, LOSS, TOP, TOTAL, vocab, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    LOGITS += row * vocab
    top = float("-inf")
    total = 0.0
    for start in range(0, vocab, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(LOGITS + cols, cols < vocab, float("-inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x, 0))
        shift = new_top
        if FAULT != "masked_block":
            shift = tl.where(new_top == float("-inf"), 0.0, new_top)  # -inf minus -inf is NaN
        total = total * tl.exp(top - shift) + tl.sum(tl.exp(x - shift), 0)
        top = new_top
    label = tl.load(LABELS + row)
    picked = tl.load(LOGITS + label, (label >= 0) & (label < vocab), float("nan")).to(tl.float32)
    tl.store(LOSS + row, tl.where(label == -100, 0.0, top - picked + tl.log(total)))
    # Kept apart, since a large maximum would swallow log(total).
    tl.store(TOP + row, top)
    tl.store(TOTAL + row, total)


@triton.jit
def _cross_entropy_backward(LOGITS, LABELS, TOP, TOTAL, DLOSS, DLOGITS, vocab, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    label, dloss = tl.load(LABELS + row), tl.load(DLOSS + row)
    top, total = tl.load(TOP + row), tl.load(TOTAL + row)
    for start in range(0, vocab, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(LOGITS + row * vocab + cols, cols < vocab, float("-inf")).to(tl.float32)
        p = tl.exp(x - top) / total
        grad = tl.where(cols == label, p - 1, p) * dloss
        tl.store(DLOGITS + row * vocab + cols, tl.where(label == -100, 0.0, grad), cols < vocab)


def cross_entropy(device, fault=""):
    class CrossEntropy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, labels):
            rows, vocab = logits.shape
            loss, top, total = (logits.new_empty(rows, dtype=torch.float32) for _ in range(3))
            _cross_entropy_forward[(rows,)](logits, labels, loss, top, total, vocab, BLOCK=1024, FAULT=fault)
            ctx.save_for_backward(logits, labels, top, total)
            return loss

        @staticmethod
        @once_differentiable
        def backward(ctx, dloss):
            logits, labels, top, total = ctx.saved_tensors
            rows, vocab = logits.shape
            dlogits = torch.empty_like(logits)
            _cross_entropy_backward[(rows,)](logits, labels, top, total, dloss.contiguous(), dlogits, vocab, BLOCK=1024)
            return dlogits, None

    def kernel(logits, labels):
        assert logits.dtype in FLOATS
        assert logits.ndim == 2
        assert logits.shape[1] > 0
        assert labels.dtype == torch.int64
        assert labels.shape == logits.shape[:1]
        return CrossEntropy.apply(logits.contiguous(), labels.contiguous())

    def reference(logits, labels):
        return F.cross_entropy(logits.float(), labels, reduction="none")

    logits = torch.randn(8, 2000, device=device, dtype=torch.bfloat16, requires_grad=True)
    return Case(kernel, reference, (logits, torch.randint(2000, (8,), device=device)))


@triton.jit
def _layer_norm_forward(X, W, B, OUT, STATS, width, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    inside = cols < width
    x = tl.load(X + row * width + cols, inside, 0.0).to(tl.float32)
    # The GPU's quick division can miss the mean of a constant row by an ulp, which rstd would magnify.
    mean = tl.div_rn(tl.sum(x, 0), tl.full((), width, tl.float32))
    centred = tl.where(inside, x - mean, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred, 0) / width + eps)
    w = tl.load(W + cols, inside, 0.0).to(tl.float32)
    b = tl.load(B + cols, inside, 0.0).to(tl.float32)
    tl.store(OUT + row * width + cols, centred * rstd * w + b, inside)
    tl.store(STATS + 2 * row, mean)
    tl.store(STATS + 2 * row + 1, rstd)


@triton.jit(do_not_specialize=["rows"])
def _layer_norm_backward(X, W, STATS, DOUT, DX, DW, DB, rows, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    inside = cols < width
    w = tl.load(W + cols, inside, 0.0).to(tl.float32)
    dw = tl.zeros((BLOCK,), tl.float32)
    db = tl.zeros((BLOCK,), tl.float32)
    first = tl.program_id(0).to(tl.int64) * ROWS
    for row in range(first, tl.minimum(first + ROWS, rows)):
        x = tl.load(X + row * width + cols, inside, 0.0).to(tl.float32)
        dout = tl.load(DOUT + row * width + cols, inside, 0.0).to(tl.float32)
        rstd = tl.load(STATS + 2 * row + 1)
        normed = tl.where(inside, (x - tl.load(STATS + 2 * row)) * rstd, 0.0)
        g = dout * w
        dx = (g - (tl.sum(g, 0) + normed * tl.sum(g * normed, 0)) / width) * rstd
        tl.store(DX + row * width + cols, dx, inside)
        dw += dout * normed
        db += dout
    tl.atomic_add(DW + cols, dw.to(DW.dtype.element_ty), inside, sem="relaxed")
    tl.atomic_add(DB + cols, db.to(DB.dtype.element_ty), inside, sem="relaxed")


def layer_norm(device, fault=""):
    def new_stats(rows, device):
        return torch.empty(rows, 2, device=device, dtype=torch.float32)

    if fault == "shared_workspace":
        new_stats = cache(new_stats)

    class LayerNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, bias, eps):
            width = len(weight)
            rows = x.numel() // width
            out, ctx.stats = torch.empty_like(x), new_stats(rows, x.device)
            _layer_norm_forward[(rows,)](x, weight, bias, out, ctx.stats, width, eps, **_row_launch(width))
            ctx.save_for_backward(x, weight)
            return out

        @staticmethod
        @once_differentiable
        def backward(ctx, dout):
            x, weight = ctx.saved_tensors
            rows, width = len(ctx.stats), len(weight)
            dx = torch.empty_like(x)
            sums = weight.dtype if fault == "half_atomics" else torch.float32
            dw, db = x.new_zeros(width, dtype=sums), x.new_zeros(width, dtype=sums)
            _layer_norm_backward[(triton.cdiv(rows, 16),)](
                x, weight, ctx.stats, dout.contiguous(), dx, dw, db, rows, width, ROWS=16, **_row_launch(width)
            )
            return dx, dw.to(weight.dtype), db.to(weight.dtype), None

    def kernel(x, weight, bias, eps=1e-5):
        assert x.dtype in FLOATS
        assert weight.dtype in FLOATS
        assert weight.dtype == bias.dtype
        assert x.ndim >= 1
        assert weight.shape == bias.shape == x.shape[-1:]
        assert 0 < len(weight) <= MAX_WIDTH, f"the width must be from 1 to {MAX_WIDTH}"
        return LayerNorm.apply(x.contiguous(), weight.contiguous(), bias.contiguous(), float(eps))

    def reference(x, weight, bias, eps=1e-5):
        return F.layer_norm(x.float(), weight.shape, weight.float(), bias.float(), eps).to(x.dtype)

    shapes = (16, 128), (128,), (128,)
    args = tuple(torch.randn(shape, device=device, dtype=torch.float16, requires_grad=True) for shape in shapes)
    return Case(kernel, reference, args)


@triton.jit(do_not_specialize=["seq", "heads"])
def _rotary(X, COS, SIN, batch_stride, seq_stride, head_stride, seq, heads, half, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    position = token % seq
    head = (tl.program_id(1).to(tl.int64) * 8 + tl.arange(0, 8))[:, None]
    cols = tl.arange(0, BLOCK)[None, :]
    cos = tl.load(COS + position * half + cols, cols < half, 0.0).to(tl.float32)
    sin = tl.load(SIN + position * half + cols, cols < half, 0.0).to(tl.float32)
    at = X + token // seq * batch_stride + position * seq_stride + head * head_stride + cols
    inside = (head < heads) & (cols < half)
    first = tl.load(at, inside, 0.0).to(tl.float32)
    second = tl.load(at + half, inside, 0.0).to(tl.float32)
    tl.store(at, first * cos - second * sin, inside)
    tl.store(at + half, second * cos + first * sin, inside)


def rotary(device, fault=""):
    def kernel(x, cos, sin):
        assert x.ndim == 4
        assert x.dtype in FLOATS
        assert cos.dtype in FLOATS
        assert sin.dtype == cos.dtype
        batch, seq, heads, dim = x.shape
        assert dim % 2 == 0
        assert 0 < dim <= 512, "the head size must be from 2 to 512"
        assert heads <= 1024, "at most 1024 heads"
        assert cos.shape == sin.shape == (seq, dim // 2)
        assert x.stride(3) == 1, "the last dimension must be contiguous"
        assert all(step or size <= 1 for size, step in zip(x.shape, x.stride(), strict=True)), "x is expanded"
        strides = (seq * heads * dim, heads * dim, dim) if fault == "ignored_stride" else x.stride()[:3]
        _rotary[(batch * seq, triton.cdiv(heads, 8))](
            x, cos.contiguous(), sin.contiguous(), *strides, seq, heads, dim // 2, triton.next_power_of_2(dim // 2)
        )
        return x

    def reference(x, cos, sin):
        first, second = x.float().chunk(2, -1)
        cos, sin = cos[:, None].float(), sin[:, None].float()
        return x.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))

    angles = torch.outer(torch.arange(16.0, device=device), 10000 ** (-torch.arange(32.0, device=device) / 32))
    args = torch.randn(2, 16, 4, 64, device=device, dtype=torch.bfloat16), angles.cos(), angles.sin()
    return Case(kernel, reference, args, options=forward_only(in_place=["x"]))


CASES = {
    **with_twins(
        geglu,
        unmasked_store="The forward store has no mask, so a ragged last block writes past the output.",
        gradient_stride="The backward pass reads the upstream gradient as if it were contiguous.",
    ),
    **with_twins(
        softmax, zero_padding="Padding loads as 0 and joins the maximum, so a very negative ragged row gives NaN."
    ),
    **with_twins(cross_entropy, masked_block="A row whose first 1,024 logits are all -inf gives NaN."),
    **with_twins(
        layer_norm,
        half_atomics="The parameters' gradients are summed across blocks of rows by atomics in half precision.",
        shared_workspace="The row statistics share one buffer, which a second forward overwrites before backward.",
    ),
    **with_twins(rotary, ignored_stride="The batch, sequence and head strides are taken to be the contiguous ones."),
}
