# Faults of stock PyTorch and torchaudio. tests/test_stock_faults.py shows each in a few lines of plain PyTorch.

- kernel: torch
  op: layer_norm
  device: cpu
  dtype: [fp16, bf16, fp16+fp32, bf16+fp32]
  check: backward
  tensor: [weight, bias]
  reason: Parameter gradients are summed over the rows in the input's dtype, even for fp32 parameters.

- kernel: torch
  op: layer_norm
  device: cpu
  dtype: [fp16, bf16]
  check: backward
  tensor: input
  profile: offset
  reason: With half parameters, the mean saved for backward is rounded to half precision.

- kernel: torch
  op: lstm
  device: cpu
  autocast: fp16
  check: runs
  message: could not create a primitive descriptor
  when: {native_fp16: false}
  reason: &onednn Autocast hands oneDNN's LSTM a half dtype that this processor lacks.
  link: https://github.com/pytorch/pytorch/issues/88136

- kernel: torch
  op: lstm
  device: cpu
  autocast: bf16
  check: runs
  message: could not create a primitive descriptor
  when: {native_bf16: false}
  reason: *onednn
  link: https://github.com/pytorch/pytorch/issues/88136

- kernel: torch
  op: lstm
  device: cpu
  check: backward
  tensor: [weight_hh_l0, bias_hh_l0]
  profile: long
  reason: Outside oneDNN, the recurrent weights' gradients are summed over the steps in half precision.

- kernel: torch
  op: lstm_cell
  device: cpu
  check: backward
  tensor: [weight_*, bias_*]
  profile: long
  reason: >-
    Parameter gradients are summed over the steps in half precision; under autocast that is because the steps share
    one cached half copy of each fp32 parameter.

- kernel: torch
  op: rnnt_loss
  dtype: bf16
  autocast: [fp16, bf16]
  check: runs
  message: logits must be float32 or float16
  reason: It has no bf16 kernel, and no autocast rule that would upcast the logits.

- kernel: torch
  op: rnnt_loss
  dtype: fp16
  autocast: [fp16, bf16]
  check: forward
  profile: large_sum
  reason: Under autocast the loss stays in fp16, so a sum over the batch above 65504 is inf.
