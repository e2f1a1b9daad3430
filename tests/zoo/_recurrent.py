"""Parts shared by the recurrent kernels, which compute in fp32 whatever their tensors hold."""

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import PackedSequence

from ._losses import Fused, Tap, autocast_dtype

NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def rounded(x, dtype):
    """Round the value of an fp32 tensor, and leave its gradient alone."""
    return Tap(value=lambda value: value.to(dtype).to(value.dtype, copy=True)).apply(x)


def lstm_gates(gates, c, tanh=torch.tanh):
    i, f, g, o = gates.chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * tanh(g)
    return o.sigmoid() * tanh(c), c


class FusedGates(Fused):
    """lstm_gates with a hand-written backward."""

    def forward(self, ctx, gates, c):
        h, new_c = lstm_gates(gates, c)
        ctx.save_for_backward(gates.clone(), c, new_c)
        return h, new_c

    def backward(self, ctx, dh, dc):
        gates, c, new_c = ctx.saved_tensors
        i, f, g, o = gates.chunk(4, -1)
        i, f, g, o, out = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid(), new_c.tanh()
        dc = dc + dh * o * (1 - out * out)
        slopes = dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g * g)
        return self.emit(torch.cat([*slopes, dh * out * o * (1 - o)], -1), gates), dc * f

    def emit(self, grad, gates):
        return grad


class Recurrent:
    """Mixin for an nn.RNNBase or nn.RNNCellBase subclass; states are a tuple, h first."""

    def weights(self, suffix, x, autocast):
        found = (getattr(self, name + suffix, None) for name in NAMES)
        return [None if p is None else self.widen(p, x, autocast) for p in found]

    def widen(self, parameter, x, autocast):
        return parameter.float()

    def result_dtype(self, x, autocast):
        return x.dtype

    def store(self, value, dtype):
        return value

    def gates(self, gates, c, dtype):
        return lstm_gates(gates, c)

    def step(self, projected, state, weight, bias, dtype):
        recurrent = F.linear(self.store(state[0], dtype), weight, bias)
        return self.gates(projected + self.store(recurrent, dtype), state[1], dtype)


class HalfOperands:
    """Rounds where a tensor-core kernel would: a product's operands and its result."""

    def widen(self, parameter, x, autocast):
        return rounded(parameter.float(), autocast or parameter.dtype)

    def store(self, value, dtype):
        return value.to(dtype).float()


class Stack(Recurrent):
    """Layers, directions and packing."""

    def forward(self, input, hx=None):
        if self.proj_size:
            raise NotImplementedError("proj_size is not supported")
        packed = isinstance(input, PackedSequence)
        x = input.data if packed else input
        autocast = autocast_dtype(x)
        unbatched = not packed and x.dim() == 2
        if packed:
            rows, sizes = x, input.batch_sizes.tolist()
        else:
            grid = x[:, None] if unbatched else self.time_major(x)
            rows, sizes = grid.flatten(0, 1), [grid.shape[1]] * len(grid)

        pair = self.mode == "LSTM"
        if hx is None:
            shape = self.num_layers * (1 + self.bidirectional), sizes[0], self.hidden_size
            first = [x.new_zeros(shape)] * (1 + pair)
        else:
            first = [s[:, None] if unbatched else s for s in (hx if pair else [hx])]
            if packed:
                first = [self.sort(s, input) for s in first]
        with torch.autocast(x.device.type, enabled=False):
            y, last = self.layers(rows, sizes, [s.float() for s in first], autocast)

        dtype = self.result_dtype(x, autocast)
        y, last = y.to(dtype), [s.to(self.state_dtype(dtype)) for s in last]
        if packed:
            y = PackedSequence(y, *input[1:])
            if input.unsorted_indices is not None:
                last = [s[:, input.unsorted_indices] for s in last]
        elif unbatched:
            last = [s[:, 0] for s in last]
        else:
            y = y.unflatten(0, grid.shape[:2])
            y = y.transpose(0, 1) if self.batch_first else y
        return y, tuple(last) if pair else last[0]

    def layers(self, x, sizes, first, autocast):
        rows, last = x.float(), []
        for layer in range(self.num_layers):
            if layer:
                rows = F.dropout(rows, self.dropout, self.training)
            outputs = []
            for direction in ("", "_reverse")[: 1 + self.bidirectional]:
                weights = self.weights(f"_l{layer}{direction}", x, autocast)
                state = [s[len(last)] for s in first]
                y, state = self.scan(rows, sizes, state, weights, direction, autocast or x.dtype)
                outputs.append(y)
                last.append(state)
            rows = torch.cat(outputs, -1)
        return rows, [torch.stack(s) for s in zip(*last, strict=True)]

    def scan(self, rows, sizes, state, weights, reverse, dtype):
        w_ih, w_hh, b_ih, b_hh = weights
        order = slice(None, None, -1 if reverse else 1)
        outputs = []
        for projected in F.linear(self.store(rows, dtype), w_ih, b_ih).split(sizes)[order]:
            live = len(projected)
            if live == sizes[0]:
                new = state = self.step(projected, state, w_hh, b_hh, dtype)
            else:
                new = self.step(projected, [s[:live] for s in state], w_hh, b_hh, dtype)
                state = [torch.cat([n, s[live:]]) for n, s in zip(new, state, strict=True)]
            outputs.append(new[0])
        return torch.cat(outputs[order]), state

    def time_major(self, x):
        return x.transpose(0, 1) if self.batch_first else x

    def sort(self, state, packed):
        return state if packed.sorted_indices is None else state[:, packed.sorted_indices]

    def state_dtype(self, dtype):
        return dtype
