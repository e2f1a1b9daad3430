"""Kernels as a few overridable steps around a hand-written backward, so that a variation replaces one step."""

import torch
import torch.distributed as dist


class Steps:
    """One call of a kernel: widen the tensors, compute with autocast off, round each result once.

    Subclasses give `forward(*tensors) -> (output, saved)` and `backward(grad, *saved) -> gradients`.
    """

    def __init__(self, **options):
        vars(self).update(options)

    def __call__(self, *tensors):
        self.device = tensors[0].device.type
        self.autocast = autocast_dtype(tensors[0])
        self.dtypes = [None if t is None else t.dtype for t in tensors]
        self.grad_enabled = torch.is_grad_enabled()
        with torch.autocast(self.device, enabled=False):
            return _Function.apply(self, *tensors)

    def load(self, tensor):
        return widen(tensor)

    def load_grad(self, grad):
        return widen(grad)

    def unpack(self, ctx):
        return ctx.saved_tensors

    def output_dtype(self):
        return self.dtypes[0]

    def store_grads(self, grads, needed):
        return [g.to(dtype) if need else None for g, dtype, need in zip(grads, self.dtypes, needed, strict=True)]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, steps, *tensors):
        output, saved = steps.forward(*(None if t is None else steps.load(t) for t in tensors))
        ctx.steps = steps
        ctx.save_for_backward(*saved)
        # A copy, so that the caller may overwrite it: it is neither a view nor a saved tensor.
        return output.to(steps.output_dtype(), copy=True)

    @staticmethod
    def backward(ctx, grad):
        steps = ctx.steps
        saved = steps.unpack(ctx)
        with torch.autocast(steps.device, enabled=False):
            grads = steps.backward(steps.load_grad(grad), *saved)
        return None, *steps.store_grads(grads, ctx.needs_input_grad[1:])


class Lowered:
    """Casts the operands to the autocast dtype first, as PyTorch does."""

    def __call__(self, *tensors):
        return super().__call__(*lowered(*tensors))


class SplitsProducts:
    """Splits every reduction and adds the parts in fp32."""

    def matmul(self, a, b):
        return sum(left @ right for left, right in zip(a.chunk(5, -1), b.chunk(5, -2), strict=True))


def named_after(steps, function):
    """Let `function` take the place of the class `steps` in its module."""
    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(function, attribute, getattr(steps, attribute))
    return function


def autocast_dtype(tensor):
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def widen(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def rounded(tensor, dtype):
    return tensor.to(dtype).to(tensor.dtype)


def lowered(*tensors):
    dtype = autocast_dtype(tensors[0])
    return [t if t is None or dtype is None else t.to(dtype) for t in tensors]


def running_sum(parts, dtype):
    """A sum whose accumulator is stored in `dtype` after each part."""
    total = 0.0
    for part in parts:
        total = rounded(total + part, dtype)
    return total


def as_if_contiguous(tensor):
    """What a kernel that ignores strides reads, wrapping around so as to stay inside the storage."""
    if tensor.is_contiguous():
        return tensor
    length = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    index = torch.arange(tensor.numel(), device=tensor.device) % length
    return tensor.as_strided((length,), (1,))[index].view(tensor.shape)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1
