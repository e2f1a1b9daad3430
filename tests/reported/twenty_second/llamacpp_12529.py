"""ggml-org/llama.cpp#12529: the Vulkan matrix-vector shader takes elements in pairs and checks the second against the
row's end only in its remainder loop. With an odd row length, a thread whose last pair fell in an unrolled loop skipped
the check and added the product of the elements after the row and after the vector.

Chosen: 32 threads; an fp16 matrix and fp32 vectors, both contiguous; reads past an allocation give zero. I saw the
fixed shader.
"""

import torch

from tests.reported.comparing import relative_error

THREADS = 32


def reference(a, x):
    return (x.float() @ a.float().T).to(x.dtype)


def _load(t, width):
    """Rows of `width` elements at the tensor's own pitch, running on into whatever follows."""
    rows, pitch = t.shape
    room = t.untyped_storage().nbytes() // t.element_size() - t.storage_offset()
    memory = t.as_strided((min(room, t.numel() + 1),), (1,)).float()
    return torch.nn.functional.pad(memory, (0, 1)).as_strided((rows, width), (pitch, 1))


def _kernel(a, x, fixed):
    assert a.dim() == x.dim() == 2 and a.shape[1] == x.shape[1] > 0
    k = a.shape[1]
    iterations = (k - 1) // (2 * THREADS) + 1  # of the thread that holds the last pair
    checked = fixed or iterations % 2 == 1  # the loops unrolled by 4 and by 2 leave only an odd count a remainder
    width = k if checked else k + k % 2
    return (_load(x.contiguous(), width) @ _load(a.contiguous(), width).T).to(x.dtype)


def bad(a, x):
    return _kernel(a, x, False)


def ok(a, x):
    return _kernel(a, x, True)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 256).half(), torch.randn(4, 256)


def trigger():
    odd = tuple(t[:, :193].contiguous() for t in example())
    for args in (example(), odd):
        assert relative_error(ok(*args), reference(*args)) < 1e-5
    assert relative_error(bad(*odd), reference(*odd)) > 0.01
