"""ggml-org/llama.cpp#23997: the Vulkan outer-product shader, as first proposed, broadcast its first operand over the
batch dimensions by taking the index modulo that operand's size. The CPU backend divides by the repeat count, so the two
paired different matrices once an operand with several was repeated. It was found and fixed within the pull request.

Chosen: fp32, and the dimensions in PyTorch's order. I saw the faulty and the fixed index lines, not the rest of the
shader.
"""

import torch

from tests.reported.comparing import relative_error


def reference(a, b):
    """a is [i, j, k, m] and b [i * r, j * s, k, n]. The result is [i * r, j * s, n, m]."""
    a = a.repeat_interleave(b.shape[0] // a.shape[0], 0).repeat_interleave(b.shape[1] // a.shape[1], 1)
    return torch.einsum("ijkm,ijkn->ijnm", a, b)


def _kernel(a, b, fixed):
    assert a.dim() == b.dim() == 4 and a.dtype == b.dtype and a.shape[2] == b.shape[2]
    assert b.shape[0] % a.shape[0] == 0 and b.shape[1] % a.shape[1] == 0
    outer, inner = (
        torch.arange(full) // (full // own) if fixed else torch.arange(full) % own
        for own, full in zip(a.shape[:2], b.shape[:2], strict=True)
    )
    return (b.float().mT @ a[outer[:, None], inner].float()).to(a.dtype)


def bad(a, b):
    return _kernel(a, b, False)


def ok(a, b):
    return _kernel(a, b, True)


def example():
    torch.manual_seed(0)
    return torch.randn(2, 3, 16, 64), torch.randn(2, 3, 16, 16)


def trigger():
    repeated = (example()[0], torch.randn(2, 6, 16, 16))
    for args in (example(), repeated):
        assert relative_error(ok(*args), reference(*args)) < 1e-5
    assert relative_error(bad(*repeated), reference(*repeated)) > 0.1
