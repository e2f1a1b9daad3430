# Faults of stock PyTorch on XLA's CPU runtime. tests/test_xla.py shows each in a few lines of plain code.

- kernel: torch
  device: xla
  op: attention
  autocast: bf16
  check: forward
  profile: sharp
  reason: Under autocast the scores are rounded to half precision before the softmax.

- kernel: torch
  device: xla
  op: batch_norm
  check: runs
  message: The size of mean should be compatible with feature count
  reason: In eval mode, backward raises.

- kernel: torch
  device: xla
  op: batch_norm
  check: forward
  tensor: running_var
  reason: The running variance is updated with the biased variance.

- kernel: torch
  device: xla
  op: [batch_norm, layer_norm]
  dtype: fp32
  check: [forward, backward]
  profile: offset
  reason: The variance cancels when the mean is large, even in fp32.

- kernel: torch
  device: xla
  op: [batch_norm, layer_norm]
  dtype: fp16
  check: [forward, backward, loss_scale]
  reason: Statistics and their gradients are computed in fp16, where they overflow, underflow and cancel.

- kernel: torch
  device: xla
  op: [batch_norm, layer_norm]
  dtype: bf16
  check: backward
  tensor: [input, weight]
  profile: [offset, tall]
  reason: The mean saved for backward is rounded to bf16.

- kernel: torch
  device: xla
  op: [layer_norm, linear]
  check: backward
  tensor: [weight, bias]
  profile: [narrow, many_rows, offset, zero_rows]
  reason: &sums Sums keep their partial results in half precision.

- kernel: torch
  device: xla
  op: log_softmax
  dtype: bf16
  check: backward
  profile: offset
  reason: *sums

- kernel: torch
  device: xla
  op: mse_loss
  dtype: [fp16, bf16]
  autocast: off
  check: forward
  reason: Squares and their sum are kept in half precision, where they are lost or overflow.

- kernel: torch
  device: xla
  op: mse_loss
  dtype: fp16
  autocast: off
  check: loss_scale
  profile: million
  reason: Backward rounds its factor for the mean to fp16, where it is subnormal, before it applies the loss scale.

- kernel: torch
  device: xla
  op: log_softmax
  dtype: fp16
  check: [forward, backward, loss_scale]
  profile: flat
  reason: A row's sum of exponentials is stored in fp16, so a flat row longer than 65504 gives -inf.

- kernel: torch
  device: xla
  op: cross_entropy
  dtype: [fp16, bf16]
  autocast: off
  check: [forward, backward]
  profile: [confident, many_classes]
  reason: A row's sum of exponentials is stored in half precision, so small losses are lost and long rows overflow.

- kernel: torch
  device: xla
  op: cross_entropy
  dtype: fp16
  autocast: off
  check: [forward, backward, loss_scale]
  profile: [smoothed_weighted, tall, many_rows]
  reason: The mean's sum and count are stored in fp16, where either may overflow.

- kernel: torch
  device: xla
  op: dropout
  dtype: [fp16, bf16]
  check: mask
  reason: The mask is drawn in the input's dtype, which skews the rate; at p = 0.001 nothing is dropped.

- kernel: torch
  device: xla
  op: [gru, lstm]
  check: runs
  profile: packed
  message: its data is not allocated yet
  reason: A packed sequence raises.

- kernel: torch
  device: xla
  op: gru
  dtype: [fp16, bf16]
  check: backward
  tensor: [weight_*, bias_*]
  profile: long
  reason: Parameter gradients are summed over the steps in half precision.

- kernel: torch_use_bf16
  op: linear
  check: [forward, backward, loss_scale]
  reason: With XLA_USE_BF16=1, a tensor says float32 and has the accuracy of bf16.
