# Faults of stock PyTorch on XLA's CPU runtime. tests/test_xla.py shows each in a few lines of plain code.

- kernel: torch
  device: xla
  op: [attention, paged_attention, varlen_attention]
  autocast: bf16
  check: [forward, backward]
  profile: [sharp, far_below, far_above, causal_few_keys]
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
  op: [batch_norm, group_norm, layer_norm]
  dtype: fp32
  check: [forward, backward]
  profile: [offset, offset_wide]
  reason: The variance cancels when the mean is large, even in fp32.

- kernel: torch
  device: xla
  op: [batch_norm, group_norm, layer_norm]
  dtype: fp16
  check: [forward, backward, loss_scale]
  reason: Statistics and their gradients are computed in fp16, where they overflow, underflow and cancel.

- kernel: torch
  device: xla
  op: [batch_norm, group_norm, layer_norm]
  dtype: bf16
  check: backward
  tensor: [input, weight]
  profile: [offset, offset_wide, tall]
  reason: The mean saved for backward is rounded to bf16.

- kernel: torch
  device: xla
  op: batch_norm
  dtype: bf16
  check: backward
  tensor: input
  profile: "*_channels"
  reason: Backward works the variance out again from a bf16 value, in bf16, so a gradient that nearly cancels loses its digits.

- kernel: torch
  device: xla
  op: [group_norm, layer_norm, linear]
  check: backward
  tensor: [weight, bias]
  reason: &sums Sums keep their partial results in half precision.

- kernel: torch
  device: xla
  op: log_softmax
  dtype: [fp16, bf16]
  check: backward
  profile: [offset, cancel_width]
  reason: *sums

- kernel: torch
  device: xla
  op: log_softmax
  dtype: [fp16, bf16]
  autocast: off
  check: forward
  profile: [narrow, "*_rows"]
  reason: A row's sum of exponentials is stored in half precision, so the result of a class that is nearly certain loses its digits.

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
  profile: [confident, many_classes, odd_rows, tall]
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

- kernel: torch
  device: xla
  op: [conv1d, conv2d]
  check: backward
  tensor: bias
  reason: *sums

- kernel: torch
  device: xla
  op: [conv1d, conv2d]
  dtype: fp16
  autocast: off
  check: [forward, backward]
  tensor: [output, input, weight]
  reason: An fp16 convolution adds up its products in fp16.

- kernel: torch
  device: xla
  op: embedding
  dtype: [fp16, bf16]
  check: backward
  reason: The gradients of a repeated index are summed in half precision, so 8,192 ones give 256 in bf16.

- kernel: torch
  device: xla
  op: gelu
  dtype: [fp16, bf16]
  check: [forward, backward]
  reason: It adds 1 to erf or tanh in half precision, so the small results of negative inputs lose their digits.

- kernel: torch
  device: xla
  op: kl_div
  dtype: [fp16, bf16]
  autocast: off
  check: forward
  reason: *sums

- kernel: torch
  device: xla
  op: kl_div
  dtype: fp16
  autocast: off
  check: [backward, loss_scale]
  profile: many_rows
  reason: The mean's count is stored in fp16, so above 65504 rows every gradient is 0.

- kernel: torch
  device: xla
  op: adamw
  dtype: [fp16, bf16]
  check: forward
  profile: [state, large_eps]
  reason: The step rounds its constants, and each intermediate result, to the weights' dtype.

- kernel: torch
  device: xla
  op: grouped_linear
  world_size: 2
  status: crash
  profile: idle_experts
  reason: Under SPMD, backward crashes if an expert with no rows lies on the border between two shards.

- kernel: torch
  device: xla
  op: [gru, lstm, lstm_cell]
  check: backward
  tensor: bias_*
  profile: "*_batch"
  reason: *sums

- kernel: torch
  device: xla
  op: [lstm, lstm_cell]
  dtype: fp16
  check: [forward, backward, loss_scale]
  profile: [saturated, "*_features"]
  reason: &sigmoid The sigmoid's exponential overflows fp16 below -11.1, so a nearly closed gate gives 0.

- kernel: torch
  device: xla
  op: swiglu
  dtype: fp16
  check: [forward, backward]
  profile: [saturated, closed, large]
  reason: *sigmoid

- kernel: torch
  device: xla
  op: softmax
  dtype: fp16
  check: [forward, backward]
  profile: flat
  reason: A row's sum of exponentials is stored in fp16, so a flat row longer than 65504 gives 0.

- kernel: torch
  device: xla
  op: softmax
  dtype: [fp16, bf16]
  autocast: off
  check: [forward, backward]
  reason: *sums

- kernel: torch
  device: xla
  op: linear_cross_entropy
  dtype: fp32
  autocast: off
  check: backward
  tensor: input
  profile: longest_classes
  when: {cpu_capability: AVX2}  # how many are lost depends on the processor; one with AVX512 stays within the limit
  reason: A narrow fp32 product adds its terms one by one, so over a large vocabulary the small ones are lost.

- kernel: torch
  device: xla
  op: quantize
  check: runs
  message: "Type not supported: Float8_e8m0fnu"
  reason: XLA tensors cannot have the dtype of MX's scales, so a cast to it raises.

- kernel: torch
  device: xla
  op: top_k_routing
  world_size: 2
  status: crash
  reason: Under SPMD, the backward pass of topk aborts the process when its rows are split over two shards.

- kernel: torch_use_bf16
  op: linear
  check: [forward, backward, loss_scale]
  reason: With XLA_USE_BF16=1, a tensor says float32 and has the accuracy of bf16.
