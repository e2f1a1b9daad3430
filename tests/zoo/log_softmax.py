"""Drop-ins for F.log_softmax."""

import torch

from ._losses import (
    Fused,
    as_function,
    autocast_dtype,
    ignore_strides,
    max_and_log_sum,
    online_max_and_log_sum,
)
from .registry import faulty, sound


class LogSoftmax(Fused):
    def __call__(self, input, dim=None, _stacklevel=3, dtype=None):
        if dim is None:
            dim = 0 if input.dim() in (0, 1, 3) else 1
        x = input if dtype is None else input.to(dtype)
        return self.apply(x.movedim(dim, -1)).movedim(-1, dim)

    def forward(self, ctx, x):
        ctx.save_for_backward(x)
        return self.normalise(x).to(self.result_dtype(x))

    def backward(self, ctx, grad):
        (x,) = ctx.saved_tensors
        return self.input_grad(grad.float(), self.normalise(x)).to(x.dtype)

    def normalise(self, x):
        top, log_sum = self.statistics(x.float())
        return x.float() - top - log_sum

    def statistics(self, x):
        return max_and_log_sum(x)

    def input_grad(self, grad, y):
        return grad - y.exp() * grad.sum(-1, keepdim=True)

    def result_dtype(self, x):
        return x.dtype


@sound("log_softmax")
@as_function
class Recomputed(LogSoftmax):
    """Keeps the input's dtype and recomputes the probabilities in backward."""


@sound("log_softmax")
@as_function
class Online(LogSoftmax):
    """Online softmax that returns fp32 under autocast and differentiates from its output."""

    def forward(self, ctx, x):
        y = self.normalise(x).to(torch.float32 if autocast_dtype(x) else x.dtype)
        ctx.save_for_backward(y)
        return y

    def backward(self, ctx, grad):
        return self.input_grad(grad.float(), ctx.saved_tensors[0].float())

    def statistics(self, x):
        return online_max_and_log_sum(x)


@faulty("log_softmax", "forward")
@as_function
class MaxStartsAtZero(LogSoftmax):
    """The running maximum starts at 0, so rows of very negative logits underflow."""

    def statistics(self, x):
        top = x.amax(-1, keepdim=True).clamp(min=0)
        return top, (x - top).exp().sum(-1, keepdim=True).log()


@faulty("log_softmax", "forward", dtype="fp16")
@as_function
class SumStoredInHalf(LogSoftmax):
    """The sum of exponentials is stored in the input's dtype and overflows on a long flat row."""

    def normalise(self, x):
        shifted = x.float() - x.amax(-1, keepdim=True)
        return shifted - shifted.exp().sum(-1, keepdim=True).to(x.dtype).float().log()


@faulty("log_softmax", "backward", dtype="fp16")
@as_function
class GradientViaBf16(LogSoftmax):
    """Backward takes every 16-bit upstream gradient through a bf16 buffer."""

    def backward(self, ctx, grad):
        return super().backward(ctx, grad.bfloat16() if grad.element_size() == 2 else grad)


@faulty("log_softmax", "dtype", dtype="bf16")
@as_function
class NeverCastBack(LogSoftmax):
    """Returns fp32 even with autocast off."""

    def result_dtype(self, x):
        return torch.float32


@faulty("log_softmax", "strided")
@as_function
class UpstreamStridesIgnored(LogSoftmax):
    """Backward reads the upstream gradient as if it were contiguous."""

    def __call__(self, *args, **kwargs):
        y = super().__call__(*args, **kwargs)
        if y.requires_grad:
            y.grad_fn.register_prehook(lambda grads: (ignore_strides(grads[0]),))
        return y


@faulty("log_softmax", "inputs_untouched")
@as_function
class UpstreamReused(LogSoftmax):
    """Backward writes its result over a contiguous upstream gradient."""

    def backward(self, ctx, grad):
        result = super().backward(ctx, grad)
        return grad.contiguous().copy_(result)


@faulty("log_softmax", "checkpoint")
@as_function
class UnpacksTwice(LogSoftmax):
    """Backward reads saved_tensors twice, which non-reentrant checkpointing forbids."""

    def backward(self, ctx, grad):
        y = self.normalise(ctx.saved_tensors[0])
        return self.input_grad(grad.float(), y).to(ctx.saved_tensors[0].dtype)


@faulty("log_softmax", "forward")
@as_function
class MaskedFirstBlock(LogSoftmax):
    """Its running maximum starts at -inf, so a first block of 16,384 that is wholly masked gives NaN."""

    def statistics(self, x):
        top, log_sum = max_and_log_sum(x)
        first = x[..., :16384].amax(-1, keepdim=True)
        return top, log_sum + (first - first)
