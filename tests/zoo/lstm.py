"""Drop-ins for nn.LSTM."""

import torch
from torch import nn

from ._recurrent import FusedGates, HalfOperands, Stack
from .registry import faulty, sound


@sound("lstm")
class Fp32Inside(Stack, nn.LSTM):
    """Autograd in fp32, rounded once to the input's dtype."""


@sound("lstm")
class TensorCore(HalfOperands, Fp32Inside):
    """Half operands, an fp32 cell state, fused gates, and results in the autocast dtype."""

    def gates(self, gates, c, dtype):
        return FusedGates().apply(gates, c)

    def result_dtype(self, x, autocast):
        return autocast or x.dtype


@faulty("lstm", "dtype", autocast="bf16")
class AutocastMeansFp16(Fp32Inside):
    """Returns fp16 under any autocast."""

    def result_dtype(self, x, autocast):
        return torch.float16 if autocast else x.dtype


@faulty("lstm", "dtype", dtype="bf16+fp32")
class StatesNotCastBack(Fp32Inside):
    """The output is cast back, but the final states keep the parameters' dtype."""

    def state_dtype(self, dtype):
        return self.weight_hh_l0.dtype


@faulty("lstm", "runs", dtype="bf16+fp32", autocast="bf16")
class NoAutocastRule(Fp32Inside):
    """Demands that input and parameters share a dtype, even under autocast."""

    def widen(self, parameter, x, autocast):
        if parameter.dtype != x.dtype:
            raise RuntimeError(f"expected {parameter.dtype} input but found {x.dtype}")
        return parameter.float()


@faulty("lstm", "forward")
class InitialStateUnsorted(Fp32Inside):
    """The initial state is not permuted to match a packed batch with unsorted lengths."""

    def sort(self, state, packed):
        return state


@faulty("lstm", "backward", dtype="bf16")
class WeightGradientSummedInHalf(Fp32Inside):
    """The recurrent weights' gradient is accumulated over time in the parameters' dtype."""

    def scan(self, rows, sizes, state, weights, reverse, dtype):
        w_ih, w_hh, b_ih, b_hh = weights
        weights = w_ih, w_hh.to(self.weight_hh_l0.dtype), b_ih, b_hh
        return super().scan(rows, sizes, state, weights, reverse, dtype)

    def step(self, projected, state, weight, bias, dtype):
        return super().step(projected, state, weight.float(), bias, dtype)


@faulty("lstm", "second_backward")
class ReserveOverwritten(Fp32Inside):
    """Backward writes the gates' gradients over the saved gates."""

    class Gates(FusedGates):
        def emit(self, grad, gates):
            gates.data.copy_(grad)
            return grad

    def gates(self, gates, c, dtype):
        return self.Gates().apply(gates, c)


@faulty("lstm", "frozen")
class BackwardFollowsInput(Fp32Inside):
    """The input weights get their gradient only when the layer's input needs one too."""

    def scan(self, rows, sizes, state, weights, reverse, dtype):
        if not rows.requires_grad:
            weights = weights[0].detach(), *weights[1:]
        return super().scan(rows, sizes, state, weights, reverse, dtype)


@faulty("lstm", "forward")
class MiddleLayerHasLastBias(Fp32Inside):
    """It tells only the first layer from the rest, so that a middle layer gets the last one's bias."""

    def weights(self, suffix, x, autocast):
        last = suffix if suffix.startswith("_l0") else f"_l{self.num_layers - 1}{suffix[3:]}"
        return [*super().weights(suffix, x, autocast)[:3], super().weights(last, x, autocast)[3]]
