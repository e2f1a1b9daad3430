"""ggml-org/llama.cpp#13155: before a batched matrix product, the CUDA backend converted the second operand to float16
as one unbroken run of elements, which is wrong for a view with gaps. The fix converts along the real strides.

Chosen: the converted buffer is then read with the view's own strides, so that a permuted view without gaps is right;
reads past that buffer see zeros; the product accumulates in float32; rows have unit stride, as ggml requires. Rests on
the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error


def reference(a, b):
    return b.float() @ a.float().repeat_interleave(len(b) // len(a), 0).mT


def _converted(b):
    left = b.untyped_storage().nbytes() // b.element_size() - b.storage_offset()
    run = b.as_strided((min(left, b.numel()),), (1,)).half()
    span = 1 + sum((size - 1) * stride for size, stride in zip(b.shape, b.stride()))
    return torch.cat([run, run.new_zeros(max(span - len(run), 0))]).as_strided(b.shape, b.stride())


def _kernel(a, b, fixed):
    assert a.dtype == torch.float16 and b.dtype == torch.float32 and a.dim() == b.dim() == 3
    assert a.shape[2] == b.shape[2] and len(b) % len(a) == 0 and a.stride(2) == b.stride(2) == 1
    narrow = b.half() if fixed else _converted(b)
    return torch.bmm(narrow.float(), a[torch.arange(len(b)) // (len(b) // len(a))].float().mT)


def bad(a, b):
    return _kernel(a, b, False)


def ok(a, b):
    return _kernel(a, b, True)


def example():
    torch.manual_seed(0)
    return (torch.rand(2, 16, 256) * 2 - 1).half(), torch.rand(4, 8, 256) * 2 - 1


def trigger():
    a, b = example()
    assert relative_error(ok(a, b), reference(a, b)) < 2e-3
    view = torch.cat([b, b[..., :64]], -1)[..., :256]
    assert relative_error(ok(a, view), reference(a, view)) < 2e-3
    assert relative_error(bad(a, view), reference(a, view)) > 0.3
