"""Drop-ins for F.linear."""

import torch

from ._steps import Lowered, SplitsProducts, Steps, as_if_contiguous, named_after, rounded, widen, world_size
from .registry import faulty, sound


def drop_in(steps):
    def linear(input, weight, bias=None):
        return steps()(input, weight, bias)

    return named_after(steps, linear)


class Linear(Steps):
    def output_dtype(self):
        return self.autocast or self.dtypes[0]

    def matmul(self, a, b):
        return a @ b

    def project(self, x, weight, bias):
        y = self.matmul(x, weight.T)
        return y if bias is None else y + bias

    def forward(self, x, weight, bias):
        y = self.project(x.reshape(-1, x.shape[-1]), weight, bias)
        return y.view(*x.shape[:-1], len(weight)), (x, weight)

    def weight_grad(self, grad, x):
        return self.matmul(grad.T, x)

    def backward(self, grad, x, weight):
        grad = grad.reshape(-1, len(weight))
        dx = self.matmul(grad, weight).view(x.shape)
        return dx, self.weight_grad(grad, x.reshape(-1, x.shape[-1])), grad.sum(0)


@sound("linear")
@drop_in
class RoundsOnce(Linear):
    """Multiplies the operands as they came, in fp32, and rounds once."""


@sound("linear")
@drop_in
class CastsOperands(Lowered, Linear):
    """Casts the operands to the autocast dtype first, as PyTorch does, and accumulates in fp32."""


@sound("linear")
@drop_in
class SplitK(SplitsProducts, Linear):
    """Splits every reduction and adds the parts in fp32."""


@faulty("linear", "runs", autocast="bf16")
@drop_in
class BackwardNeedsAutocast(Linear):
    """Counts on autocast to reconcile the upstream gradient with the weight, but backward runs outside it."""

    def backward(self, grad, x, weight):
        if self.autocast not in (None, self.dtypes[1]):
            raise RuntimeError(f"expected m1 and m2 to have the same dtype: {self.autocast} != {self.dtypes[1]}")
        return super().backward(grad, x, weight)


@faulty("linear", "forward", dtype="bf16")
@drop_in
class HalfAccumulator(Linear):
    """Keeps forward's accumulator in the output's dtype between tiles of 16 features."""

    def project(self, x, weight, bias):
        y = 0.0 if bias is None else bias
        for left, right in zip(x.split(16, 1), weight.split(16, 1), strict=True):
            y = rounded(y + left @ right.T, self.output_dtype())
        return y


@faulty("linear", "forward")
@drop_in
class SilentTf32(Linear):
    """Truncates fp32 operands to TF32's ten bits of mantissa without being asked to."""

    def matmul(self, a, b):
        a, b = ((t.float().view(torch.int32) & -(2**13)).view(torch.float32) for t in (a, b))
        return a @ b


@faulty("linear", "backward")
@drop_in
class DropsRaggedRows(Linear):
    """Rounds the number of 64-row tiles down in the weight's gradient."""

    def weight_grad(self, grad, x):
        rows = max(len(x) // 64, 1) * 64
        return super().weight_grad(grad[:rows], x[:rows])


@faulty("linear", "grad_dtype", dtype="bf16+fp32")
@drop_in
class GradsInOutputDtype(Linear):
    """Returns every gradient in the output's dtype."""

    def store_grads(self, grads, needed):
        return [g.to(self.output_dtype()) if need else None for g, need in zip(grads, needed, strict=True)]


@faulty("linear", "ranks", world_size=2)
@drop_in
class BypassesDdp(Linear):
    """In distributed runs adds straight into weight.grad, so that DistributedDataParallel's hook never fires."""

    def __call__(self, x, weight, bias):
        if world_size() == 1 or not (weight.is_leaf and weight.requires_grad):
            return super().__call__(x, weight, bias)

        def accumulate(grad):
            weight.grad = grad.clone() if weight.grad is None else weight.grad + grad

        alias = weight.detach().requires_grad_()
        alias.register_hook(accumulate)
        return super().__call__(x, alias, bias)


@faulty("linear", "loss_scale", dtype="fp16")
@drop_in
class ClampsUpstream(Linear):
    """Saturates the upstream gradient at fp8's 448, which only a scaled loss reaches."""

    def load_grad(self, grad):
        return widen(grad).clamp(-448, 448)


@faulty("linear", "frozen")
@drop_in
class SavesInputForWrongFlag(Linear):
    """Keeps the input only if the input needs a gradient, though it is the weight's gradient that uses it."""

    def __call__(self, x, weight, bias):
        self.keeps_input = x.requires_grad
        return super().__call__(x, weight, bias)

    def forward(self, x, weight, bias):
        y, saved = super().forward(x, weight, bias)
        return y, saved if self.keeps_input else (torch.zeros_like(x), weight)


@faulty("linear", "forward", dtype="bf16")
@drop_in
class SplitKInHalf(Linear):
    """Cuts a deep product into 16 slices, and adds their results in the output's dtype."""

    def matmul(self, a, b):
        if a.shape[1] < 4096:
            return a @ b
        total = 0
        for left, right in zip(a.chunk(16, 1), b.chunk(16, 0), strict=True):
            total = rounded(total + left @ right, self.output_dtype())
        return total


@faulty("linear", "other_batches")
@drop_in
class SmallBatchDropsBias(Linear):
    """Its path for a single row, as in decoding, forgets the bias."""

    def project(self, x, weight, bias):
        return super().project(x, weight, bias if len(x) > 1 else None)


@faulty("linear", "strided")
@drop_in
class LongPathIgnoresStrides(Linear):
    """Only its path for thousands of rows reads the input as if it were contiguous."""

    def load(self, tensor):
        return widen(as_if_contiguous(tensor) if len(tensor) > 3072 else tensor)
