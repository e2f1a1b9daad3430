"""ggml-org/llama.cpp#27096: the CPU soft_max_back builds its result in dst in several passes, beginning with a copy of
dy. The allocator may give it y's memory for dst, and then y is gone before it is used.

Chosen: from the report's text alone; dst is an argument, and is either a tensor of its own or one of the sources.
"""

import torch

from tests.reported.comparing import outputs_agree

in_place = ("dst",)


def reference(dy, y, dst, scale=1.0):
    return dst.copy_(scale * y * (dy - (y * dy).sum(-1, keepdim=True)))


def _kernel(dy, y, dst, scale, fixed):
    assert dy.shape == y.shape == dst.shape
    assert all(t.dtype == torch.float32 and t.is_contiguous() for t in (dy, y, dst))
    for grad, prob, out in zip(*(t.view(-1, t.shape[-1]) for t in (dy, y, dst))):
        dot = prob @ grad
        if fixed:
            out.copy_((grad - dot) * prob * scale)
        else:
            out.copy_(grad)
            out.sub_(dot)
            out.mul_(prob)
            out.mul_(scale)
    return dst


def bad(dy, y, dst, scale=1.0):
    return _kernel(dy, y, dst, scale, fixed=False)


def ok(dy, y, dst, scale=1.0):
    return _kernel(dy, y, dst, scale, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 64), torch.randn(16, 64).softmax(-1), torch.zeros(16, 64)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-5)


def trigger():
    def aliased():
        dy, y, _ = example()
        return dy, y, y

    def result_right(kernel):
        want = reference(*(a.double() for a in example()))
        return torch.allclose(kernel(*aliased()).double(), want, atol=1e-5)

    assert _right(ok, example())
    assert result_right(ok)
    assert not result_right(bad)
