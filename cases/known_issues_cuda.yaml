# Faults of stock PyTorch and torchaudio on CUDA. tests/test_cuda_faults.py shows each in a few lines of plain PyTorch.

- kernel: [torch, sdpa_cudnn]
  op: attention
  device: cuda
  check: strided
  message: with the upstream gradient
  reason: >-
    cuDNN's backward keeps the upstream gradient's strides from the first call of each shape, so a later call with
    other strides gets wrong gradients.

- kernel: [torch, sdpa_cudnn]
  op: attention
  device: cuda
  check: [forward, backward]
  profile: empty_rows
  starts_at: {empty_rows: 1}
  reason: Under cuDNN, a row that a boolean mask hides wholly attends to the hidden keys, instead of giving zeros.
  link: https://github.com/pytorch/pytorch/pull/131863

- kernel: [torch, sdpa_cudnn, sdpa_efficient]
  op: attention
  device: cuda
  check: backward
  profile: rows_at_1e9
  starts_at: {masked_rows: 1}
  reason: In a row masked wholly with a large finite number, backward takes every attention weight as 1.

- kernel: [torch, sdpa_cudnn, sdpa_efficient]
  op: attention
  device: cuda
  check: [forward, backward]
  profile: rows_at_min
  starts_at: {masked_rows: 1}
  reason: A row masked wholly with the most negative fp32 or bf16 number gives zeros, where the CPU gives the values' mean.

- kernel: torch
  op: cross_entropy
  device: cuda
  dtype: fp16
  autocast: off
  check: [backward, loss_scale]
  profile: many_rows
  starts_at: {rows: 65505}
  reason: The mean's count is stored in fp16, so above 65504 rows the loss looks right and every gradient is 0.
  link: https://github.com/pytorch/pytorch/issues/61523

- kernel: torch
  op: ctc_loss
  device: cuda
  dtype: [fp16, bf16]
  autocast: [fp16, bf16]
  check: runs
  message: not implemented for
  reason: It has no half kernel, and CUDA's autocast, unlike the CPU's, does not upcast the log-probabilities.

- kernel: [torch, returnn]
  op: [gru, lstm]
  device: cuda
  autocast: bf16
  check: [dtype, loss_scale]
  message: [is fp16, is not finite]
  starts_at: {steps: 1}
  reason: Under bf16 autocast, cuDNN's recurrent layers run in fp16 and return fp16, with its narrow range.
  link: https://github.com/rwth-i6/returnn/issues/1529

- kernel: [torch, returnn]
  op: [gru, lstm]
  device: cuda
  dtype: fp32
  autocast: off
  check: [forward, backward]
  message: the rounding floor
  reason: In small layers cuDNN approximates its gate functions, which costs fp32 results about 5e-6, or tens of ulps.

- kernel: torch
  op: rnnt_loss
  device: cuda
  status: fail
  profile: degenerate
  reason: The loss and gradient of an empty target come from memory that was never written.
  link: https://github.com/pytorch/audio/issues/3048
