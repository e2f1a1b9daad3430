"""Drop-ins for nn.LSTMCell."""

import torch
import torch.nn.functional as F
from torch import nn

from ._losses import Tap, autocast_dtype
from ._recurrent import FusedGates, HalfOperands, Recurrent, lstm_gates
from .registry import faulty, sound


@sound("lstm_cell")
class Fp32Inside(Recurrent, nn.LSTMCell):
    """Autograd in fp32, rounded to the input's dtype after each step."""

    def forward(self, input, hx=None):
        autocast = autocast_dtype(input)
        if hx is None:
            hx = [input.new_zeros(*input.shape[:-1], self.hidden_size)] * 2
        # The widened weights travel with the state, so that an unrolled loop sums their
        # gradients in fp32 even when the parameters are half.
        versions = [(id(p), p._version, p.requires_grad) for p in self.parameters()]
        key = versions, autocast, torch.is_grad_enabled()
        carried_key, weights = getattr(hx[0], "carried_weights", (None, None))
        if carried_key != key:
            weights = self.weights("", input, autocast)
        with torch.autocast(input.device.type, enabled=False):
            state = self.advance(input, [s.float() for s in hx], weights, autocast or input.dtype)
        h, c = self.cast(*state, input.dtype)
        h.carried_weights = key, weights
        return h, c

    def advance(self, x, state, weights, dtype):
        w_ih, w_hh, b_ih, b_hh = weights
        projected = F.linear(self.store(x.float(), dtype), w_ih, b_ih)
        return self.step(projected, state, w_hh, b_hh, dtype)

    def cast(self, h, c, dtype):
        return h.to(dtype), c.to(dtype)


@sound("lstm_cell")
class TensorCore(HalfOperands, Fp32Inside):
    """Half operands and fused gates with a hand-written backward."""

    def gates(self, gates, c, dtype):
        return FusedGates().apply(gates, c)


@faulty("lstm_cell", "backward", autocast="bf16")
class CachedHalfWeights(Fp32Inside):
    """All steps share one half copy of the weights, so their gradients are summed in half."""

    def widen(self, parameter, x, autocast):
        return parameter.to(autocast or torch.float32)

    def advance(self, x, state, weights, dtype):
        weights = [None if w is None else w.float() for w in weights]
        return super().advance(x, state, weights, dtype)


@faulty("lstm_cell", "forward")
class ApproximateTanh(Fp32Inside):
    """Uses a rational approximation of tanh, good to 1e-4, in fp32 too."""

    def gates(self, gates, c, dtype):
        def tanh(x):
            x = x.clamp(-4.97, 4.97)
            s = x * x
            above = x * (135135 + s * (17325 + s * (378 + s)))
            return above / (135135 + s * (62370 + s * (3150 + s * 28)))

        return lstm_gates(gates, c, tanh)


@faulty("lstm_cell", "dtype", dtype="fp16")
class CellStateStaysFp32(Fp32Inside):
    """Casts h back to the input's dtype but not c."""

    def cast(self, h, c, dtype):
        return h.to(dtype), c


@faulty("lstm_cell", "backward")
class CellGradientDropped(Fp32Inside):
    """Backward ignores the upstream gradient of c."""

    class Gates(FusedGates):
        def backward(self, ctx, dh, dc):
            return super().backward(ctx, dh, torch.zeros_like(dc))

    def gates(self, gates, c, dtype):
        return self.Gates().apply(gates, c)


@faulty("lstm_cell", "loss_scale", dtype="fp16")
class ClipsGateGradients(Fp32Inside):
    """Clips the gates' gradients at 100, which scaled gradients exceed."""

    def gates(self, gates, c, dtype):
        return lstm_gates(Tap(grad=lambda grad: grad.clamp(-100, 100)).apply(gates), c)


@faulty("lstm_cell", "inputs_untouched")
class BiasesFoldedInPlace(Fp32Inside):
    """Folds bias_hh into bias_ih in place, changing the parameters though not their sum."""

    def forward(self, input, hx=None):
        if self.bias and self.bias_hh.any():
            self.bias_ih.data.add_(self.bias_hh.data)
            self.bias_hh.data.zero_()
        return super().forward(input, hx)
