"""Drop-ins for nn.GRU."""

import torch
import torch.nn.functional as F
from torch import nn

from ._losses import Tap, ignore_strides
from ._recurrent import HalfOperands, Stack
from .registry import faulty, sound


@sound("gru")
class Fp32Inside(Stack, nn.GRU):
    """Autograd in fp32, rounded once to the input's dtype."""

    def step(self, projected, state, weight, bias, dtype):
        (h,) = state
        recurrent = self.store(F.linear(self.store(h, dtype), weight, bias), dtype)
        (xr, xz, xn), (hr, hz, hn) = projected.chunk(3, -1), recurrent.chunk(3, -1)
        candidate = (xn + (xr + hr).sigmoid() * hn).tanh()
        return (self.blend(candidate, h, (xz + hz).sigmoid()),)

    def blend(self, candidate, h, z):
        return (1 - z) * candidate + z * h


@sound("gru")
class TensorCore(HalfOperands, Fp32Inside):
    """Half operands, an fp32 state, and the update as an interpolation."""

    def blend(self, candidate, h, z):
        return torch.lerp(candidate, h, z)


class _FoldedBiases(Fp32Inside):
    def folds(self):
        return True

    def scan(self, rows, sizes, state, weights, reverse, dtype):
        w_ih, w_hh, b_ih, b_hh = weights
        if self.bias and self.folds():
            weights = w_ih, w_hh, b_ih + b_hh, None
        return super().scan(rows, sizes, state, weights, reverse, dtype)


@faulty("gru", "forward")
class BiasesFolded(_FoldedBiases):
    """Adds the two biases up front, which takes the candidate's out of the reset gate."""


@faulty("gru", "no_grad")
class InferenceFoldsBiases(_FoldedBiases):
    """The inference path alone adds the two biases up front."""

    def folds(self):
        return not torch.is_grad_enabled()


@faulty("gru", "backward")
class ChunksCutGradient(Fp32Inside):
    """Long sequences run in chunks of 256 steps, and no gradient crosses between chunks."""

    def scan(self, rows, sizes, state, weights, reverse, dtype):
        self.steps = 0
        return super().scan(rows, sizes, state, weights, reverse, dtype)

    def step(self, projected, state, weight, bias, dtype):
        if self.steps and self.steps % 256 == 0:
            state = [state[0].detach()]
        self.steps += 1
        return super().step(projected, state, weight, bias, dtype)


@faulty("gru", "grad_dtype", dtype="bf16+fp32")
class GradientsInInputDtype(Fp32Inside):
    """Parameter gradients are returned in the input's dtype."""

    def widen(self, parameter, x, autocast):
        return Tap(grad=lambda grad: grad.to(x.dtype)).apply(parameter).float()


@faulty("gru", "strided")
class InputStridesIgnored(Fp32Inside):
    """Reads the input as if it were contiguous."""

    def time_major(self, x):
        return super().time_major(Tap(value=ignore_strides).apply(x))


@faulty("gru", "inputs_untouched")
class InitialStateIsWorkspace(Fp32Inside):
    """Leaves the final state in the caller's initial state."""

    def forward(self, input, hx=None):
        y, last = super().forward(input, None if hx is None else hx.clone())
        if hx is not None and hx.is_contiguous():
            hx.data.copy_(last.detach())
        return y, last


@faulty("gru", "ranks", world_size=2)
class WritesGradDirectly(Fp32Inside):
    """Accumulates straight into .grad, so DistributedDataParallel's hooks never fire."""

    def widen(self, parameter, x, autocast):
        def accumulate(grad):
            grad = grad.to(parameter.dtype, copy=True)
            parameter.grad = grad if parameter.grad is None else parameter.grad + grad

        copy = parameter.detach().float()
        if parameter.requires_grad:
            copy.requires_grad_().register_hook(accumulate)
        return copy
