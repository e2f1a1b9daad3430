"""RETURNN's rf.LSTM and rf.LayerNorm, on its torch back end."""

from collections.abc import Sequence
from typing import Any

import returnn.frontend as rf
import torch
from returnn.util.basic import BehaviorVersion
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

rf.select_backend_torch()
rf.init_train_step_run_ctx(train_flag=True)  # or cuDNN keeps nothing for backward
if not BehaviorVersion.is_set():
    # Every config names a version. Without one, RETURNN keeps old behaviour that it has since put right.
    BehaviorVersion.set(BehaviorVersion._latest_behavior_version)


def layer_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5
) -> Any:
    dims = [rf.Dim(size) for size in input.shape]
    features = dims[-len(normalized_shape) :]
    norm = rf.LayerNorm(features if len(features) > 1 else features[0], eps=eps)
    norm.scale = _named(weight, features)
    norm.bias = _named(torch.zeros_like(weight) if bias is None else bias, features)  # old releases need one
    return norm(_named(input, dims)).copy_compatible_to_dims_raw(dims)


class LSTM(nn.Module):
    """One layer in one direction. rf.LSTM has PyTorch's gate order, and one bias for its two."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True, batch_first: bool = False) -> None:
        super().__init__()
        self.weights = nn.LSTM(input_size, hidden_size, bias=bias)  # never called
        self.batch_first = batch_first

    def forward(self, input: Tensor | PackedSequence, hx: Sequence[Tensor] | None = None) -> Any:
        if isinstance(input, Tensor):
            return self._padded(input, None, hx)
        with torch.autocast(input.data.device.type, enabled=False):
            padded, lengths = pad_packed_sequence(input, self.batch_first)
        output, states = self._padded(padded, lengths, hx)
        with torch.autocast(output.device.type, enabled=False):
            return pack_padded_sequence(output, lengths, self.batch_first, enforce_sorted=False), states

    def _padded(self, input: Tensor, lengths: Tensor | None, hx: Sequence[Tensor] | None) -> Any:
        own = dict(self.weights.named_parameters())
        features, hidden = rf.Dim(self.weights.input_size), rf.Dim(self.weights.hidden_size)
        lstm = rf.LSTM(features, hidden, with_bias=self.weights.bias)
        lstm.ff_weight = _named(own["weight_ih_l0"], lstm.ff_weight.dims)
        lstm.rec_weight = _named(own["weight_hh_l0"], lstm.rec_weight.dims)
        if self.weights.bias:
            lstm.bias = _named(own["bias_ih_l0"] + own["bias_hh_l0"], lstm.bias.dims)

        steps, samples = input.shape[1::-1] if self.batch_first else input.shape[:2]
        batch = rf.Dim(samples)
        time = rf.Dim(steps if lengths is None else _named(lengths.int(), [batch]))
        leading = [batch, time] if self.batch_first else [time, batch]
        # RETURNN gives its default states the dtype of its parameters, where PyTorch takes the input's.
        hx = hx or [own["weight_hh_l0"].new_zeros(1, samples, hidden.dimension)] * 2
        h, c = (_named(state[0], [batch, hidden]) for state in hx)

        output, last = lstm(_named(input, [*leading, features]), state=rf.LstmState(h=h, c=c), spatial_dim=time)
        states = tuple(state.copy_compatible_to_dims_raw([batch, hidden])[None] for state in (last.h, last.c))
        return output.copy_compatible_to_dims_raw([*leading, hidden]), states


def _named(tensor: Tensor, dims: Sequence[Any]) -> Any:
    return rf.Tensor("operand", dims=dims, dtype=str(tensor.dtype).removeprefix("torch."), raw_tensor=tensor)
