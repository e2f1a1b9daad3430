"""CUDA C++ kernels, compiled by NVRTC on first use. Each is sound until `fault` switches on one mistake."""

import sys
from functools import cache
from unittest import mock

import torch
import torch.nn.functional as F

from . import Case
from .in_triton import forward_only, with_twins

TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "float"}

# Inline PTX in place of cuda_fp16.h and cuda_bf16.h, so that no toolkit headers are needed.
HALVES = r"""
struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };
__device__ float get(float x) { return x; }
__device__ float get(f16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }
__device__ float get(bf16 x) { return __uint_as_float((unsigned)x.bits << 16); }
__device__ void put(float& to, float x) { to = x; }
__device__ void put(f16& to, float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(x)); }
__device__ void put(bf16& to, float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(x)); }
"""

REDUCE = r"""
template <bool MAX> __device__ float warp_reduce(float x) {
  for (int step = 16; step > 0; step /= 2) {
    float other = __shfl_xor_sync(0xffffffffu, x, step);
    x = MAX ? fmaxf(x, other) : x + other;
  }
  return x;
}

// Every thread gets the result. The block must be a whole number of warps.
template <bool MAX> __device__ float block_reduce(float x, float identity) {
  __shared__ float partial[32];
  unsigned lane = threadIdx.x % 32;
  x = warp_reduce<MAX>(x);
  if (lane == 0) partial[threadIdx.x / 32] = x;
#ifndef FAULT_missing_barrier
  __syncthreads();
#endif
  x = lane < blockDim.x / 32 ? partial[lane] : identity;
  __syncthreads();
  return warp_reduce<MAX>(x);
}
"""

SOURCES = {
    "silu_and_mul": r"""
constexpr int LANES = 16 / sizeof(T);
struct alignas(16) Pack { T at[LANES]; };

__device__ float gated(float gate, float up) { return gate / (1.0f + __expf(-gate)) * up; }

extern "C" __global__ void silu_and_mul(const T* gate, const T* up, T* out, int n) {
  long long first = (long long)blockIdx.x * blockDim.x + threadIdx.x, step = (long long)gridDim.x * blockDim.x;
#ifdef FAULT_unaligned
  bool aligned = true;
#else
  bool aligned = ((unsigned long long)gate | (unsigned long long)up | (unsigned long long)out) % 16 == 0;
#endif
  long long packs = aligned ? n / LANES : 0;
  for (long long i = first; i < packs; i += step) {
    Pack g = ((const Pack*)gate)[i], u = ((const Pack*)up)[i], o;
#pragma unroll
    for (int j = 0; j < LANES; ++j) put(o.at[j], gated(get(g.at[j]), get(u.at[j])));
    ((Pack*)out)[i] = o;
  }
#ifdef FAULT_dropped_tail
  if (aligned) return;
#endif
  for (long long i = packs * LANES + first; i < n; i += step) put(out[i], gated(get(gate[i]), get(up[i])));
}
""",
    "rms_norm": r"""
extern "C" __global__ void rms_norm(const T* x, const T* weight, T* out, int width, double eps) {
  x += (long long)blockIdx.x * width;
  out += (long long)blockIdx.x * width;
  float squares = 0.0f;
  for (long long i = threadIdx.x; i < width; i += blockDim.x) squares += get(x[i]) * get(x[i]);
  float scale = rsqrtf(block_reduce<false>(squares, 0.0f) / width + (float)eps);
  for (long long i = threadIdx.x; i < width; i += blockDim.x) put(out[i], get(x[i]) * scale * get(weight[i]));
}
""",
    "shared_softmax": r"""
extern "C" __global__ void shared_softmax(const T* x, T* out, int width) {
  extern __shared__ float row[];  // a thread reads back only what it wrote
  x += (long long)blockIdx.x * width;
  out += (long long)blockIdx.x * width;
  const float lowest = __uint_as_float(0xff800000u);
  float top = lowest, total = 0.0f;
  for (int i = threadIdx.x; i < width; i += blockDim.x) top = fmaxf(top, row[i] = get(x[i]));
  top = block_reduce<true>(top, lowest);
  for (int i = threadIdx.x; i < width; i += blockDim.x) total += row[i] = __expf(row[i] - top);
  total = block_reduce<false>(total, 0.0f);
  for (int i = threadIdx.x; i < width; i += blockDim.x) put(out[i], row[i] / total);
}
""",
    "scatter_add": r"""
extern "C" __global__ void scatter_add(const T* src, const long long* index, float* out, int width, int segments) {
  long long segment = index[blockIdx.x];
  if (segment < 0 || segment >= segments) return;
  for (long long i = threadIdx.x; i < width; i += blockDim.x)
    atomicAdd(out + segment * width + i, get(src[(long long)blockIdx.x * width + i]));
}
""",
}


@cache
def _compiled(name, dtype, fault, device):
    """`device` is in the cache's key because a module is loaded into one device's context."""
    from torch.utils import cpp_extension

    source = f"#define FAULT_{fault}\n{HALVES}\nusing T = {TYPES[dtype]};\n{REDUCE}{SOURCES[name]}"
    # torch insists on a toolkit folder, though nothing is included from it.
    with mock.patch.object(cpp_extension, "CUDA_HOME", cpp_extension.CUDA_HOME or sys.prefix):
        return torch.cuda._compile_kernel(source, name)


def _launch(name, fault, blocks, threads, *args, shared_mem=0):
    """Floats arrive as doubles and integers as 32-bit ints. The first argument gives T."""
    device = args[0].device
    assert args[0].dtype in TYPES, "fp16, bf16 or fp32 only"
    assert all(size < 2**31 for size in (blocks, *args) if isinstance(size, int)), "sizes must fit in 32 bits"
    if blocks:
        with torch.cuda.device(device):
            stream = torch.cuda.default_stream() if fault == "default_stream" else torch.cuda.current_stream()
            kernel = _compiled(name, args[0].dtype, fault, device)
            kernel((blocks, 1, 1), (threads, 1, 1), list(args), shared_mem=shared_mem, stream=stream)


def _threads(width):
    return min((width + 31) // 32 * 32, 512)


def silu_and_mul(device, fault=""):
    def kernel(gate, up):
        assert gate.shape == up.shape
        assert gate.dtype == up.dtype
        out, n = gate.new_empty(gate.shape), gate.numel()
        _launch("silu_and_mul", fault, min((n + 2047) // 2048, 4096), 256, gate.contiguous(), up.contiguous(), out, n)
        return out

    def reference(gate, up):
        return (F.silu(gate.float()) * up.float()).to(gate.dtype)

    args = tuple(torch.randn(16, 256, device=device, dtype=torch.float16) for _ in range(2))
    return Case(kernel, reference, args, options=forward_only())


def rms_norm(device, fault=""):
    def kernel(x, weight, eps=1e-6):
        assert x.ndim >= 1
        assert weight.shape == x.shape[-1:]
        assert len(weight) > 0
        assert weight.dtype == x.dtype
        out, width = x.new_empty(x.shape), len(weight)
        rows = x.numel() // width
        _launch("rms_norm", fault, rows, _threads(width), x.contiguous(), weight.contiguous(), out, width, float(eps))
        return out

    def reference(x, weight, eps=1e-6):
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight.float()).to(x.dtype)

    args = tuple(torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in ((16, 256), (256,)))
    return Case(kernel, reference, args, options=forward_only())


def shared_softmax(device, fault=""):
    def kernel(x):
        assert x.ndim >= 1
        assert 0 < x.shape[-1] <= 8192, "the width must be from 1 to 8192, to fit in shared memory"
        out, width = x.new_empty(x.shape), x.shape[-1]
        rows = x.numel() // width
        _launch("shared_softmax", fault, rows, _threads(width), x.contiguous(), out, width, shared_mem=4 * width)
        return out

    def reference(x):
        return torch.softmax(x, -1)

    # A router's logits over 32 experts.
    return Case(kernel, reference, (torch.randn(64, 32, device=device),), options=forward_only())


def scatter_add(device, fault=""):
    def kernel(src, index, segments):
        assert src.ndim == 2
        assert src.shape[1] > 0
        assert segments > 0
        assert index.dtype == torch.int64
        assert index.shape == src.shape[:1]
        rows, width = src.shape
        out = src.new_empty(segments, width, dtype=torch.float32)
        if fault == "empty_output":
            out.index_fill_(0, index.clamp(0, segments - 1), 0)
        else:
            out.zero_()
        _launch("scatter_add", fault, rows, _threads(width), src.contiguous(), index.contiguous(), out, width, segments)
        return out.to(src.dtype)

    def reference(src, index, segments):
        kept = (index >= 0) & (index < segments)  # any other index marks padding
        wide = src.float()
        return wide.new_zeros(segments, src.shape[1]).index_add(0, index[kept], wide[kept]).to(src.dtype)

    index = torch.randperm(64, device=device) % 8
    args = torch.randn(64, 64, device=device, dtype=torch.float16), index, 8
    return Case(kernel, reference, args, options=forward_only())


CASES = {
    **with_twins(rms_norm, default_stream="It is launched on the default stream, whatever the current one is."),
    **with_twins(
        shared_softmax, missing_barrier="No barrier follows the warps' partial results, so rows wider than 32 race."
    ),
    **with_twins(
        scatter_add, empty_output="The output comes from torch.empty, and a segment that no row names is never zeroed."
    ),
    # Last, because a misaligned address leaves the process's CUDA context unusable.
    **with_twins(
        silu_and_mul,
        dropped_tail="The vector path leaves the elements after the last whole 16 bytes unwritten.",
        unaligned="It loads 16 bytes at a time without checking alignment, so a view at an odd offset crashes it.",
    ),
}
