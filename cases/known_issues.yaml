# Faults of stock PyTorch and torchaudio. tests/test_stock_faults.py shows each in a few lines of plain PyTorch.

- kernel: torch
  op: layer_norm
  device: cpu
  dtype: [fp16, bf16, fp16+fp32, bf16+fp32]
  check: backward
  tensor: [weight, bias]
  starts_at: {rows: 64}
  reason: Parameter gradients are summed over the rows in the input's dtype, even for fp32 parameters.

- kernel: torch
  op: layer_norm
  device: cpu
  dtype: [fp16, bf16]
  check: backward
  tensor: input
  profile: offset
  starts_at: {offset: 8}
  reason: With half parameters, the mean saved for backward is rounded to half precision.

- kernel: torch
  op: lstm
  device: cpu
  autocast: fp16
  check: runs
  message: could not create a primitive descriptor
  reason: &onednn Autocast hands oneDNN's LSTM a half dtype that it cannot run on this processor.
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
  device: [cpu, cuda]
  check: backward
  tensor: [weight_*, bias_*]
  profile: long
  starts_at: {calls: 64}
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

- kernel: torch
  op: gru
  device: cpu
  check: backward
  tensor: [weight_hh_l0, bias_hh_l0]
  profile: long
  starts_at: {steps: 32}
  reason: The recurrent weights' gradients are summed over the steps in half precision.

- kernel: torch
  op: attention
  device: cpu
  check: backward
  profile: [rows_at_1e9, rows_at_min]
  starts_at: {masked_rows: 1}
  reason: >-
    In a row masked wholly with a large finite number, the saved logsumexp loses log(keys), so backward takes every
    attention weight as 1.

- kernel: torch
  op: attention
  device: cpu
  check: backward
  profile: [tall, cancel_queries, longest_keys]
  starts_at: {queries: 32768, keys: 65536}
  reason: Gradients are summed over the blocks of queries, and of keys, in half precision.

- kernel: torch
  op: batch_norm
  device: cpu
  dtype: [fp16, bf16]
  check: [forward, backward]
  profile: [offset, tall, longest_channels]
  starts_at: {offset: 8}
  reason: With half parameters, the batch's mean is rounded to half precision before it is used.
  link: https://github.com/pytorch/pytorch/issues/140112

- kernel: torch
  op: batch_norm
  device: cpu
  dtype: [fp16, bf16]
  check: strided
  profile: long_channels
  reason: >-
    For an input that is not contiguous, backward rounds a term of the input's gradient to half precision before it is
    subtracted. That doubles the error, and costs a few elements of a small batch several digits.

- kernel: torch
  op: log_softmax
  device: cpu
  dtype: fp16
  check: [forward, backward]
  profile: flat
  starts_at: {classes: 65505}
  reason: A row's sum of exponentials is stored in fp16, so a flat row longer than 65504 gives -inf.

- kernel: torch
  op: log_softmax
  device: cpu
  dtype: [fp16, bf16]
  check: forward
  profile: [usual_rows, odd_rows, long_rows, many_rows]
  reason: A row's sum of exponentials is stored in half precision, so a log-probability near zero loses its digits.

- kernel: torch
  op: cross_entropy
  device: cpu
  dtype: [fp16, bf16]
  autocast: off
  check: [forward, backward]
  profile: [confident, many_classes, usual_rows, odd_rows]
  reason: A row's sum of exponentials is stored in half precision, so small losses are lost and long rows overflow.

- kernel: torch
  op: cross_entropy
  device: cpu
  dtype: fp16
  autocast: off
  check: [forward, backward, loss_scale]
  profile: [tall, many_rows]
  starts_at: {rows: 8192}
  reason: The mean's sum and count are stored in fp16, where either may overflow.
  link: https://github.com/pytorch/pytorch/issues/85791

- kernel: torch
  op: cross_entropy
  device: cpu
  dtype: [fp16, bf16]
  autocast: off
  check: [forward, backward, loss_scale]
  profile: [typical, sum, ignored, weighted, smoothed, smoothed_weighted, negative, tall, many_rows]
  reason: Reductions add up the rows' losses and weights in half precision, which costs several ulps.

- kernel: torch
  op: mse_loss
  device: [cpu, cuda]
  dtype: fp16
  autocast: off
  check: forward
  profile: far
  starts_at: {difference: 256}
  reason: Each square is stored in fp16, so one difference above 256 makes the mean inf.
  documented: true
  link: https://docs.pytorch.org/docs/stable/notes/numerical_accuracy.html#extremal-values

- kernel: torch
  op: mse_loss
  device: [cpu, cuda]
  dtype: fp16
  autocast: off
  check: loss_scale
  profile: million
  starts_at: {elements: 262144}
  reason: Backward rounds 2 / count to fp16, where it is subnormal, before it applies the loss scale.

- kernel: torch
  op: mse_loss
  dtype: [fp16+fp32, bf16+fp32]
  autocast: off
  check: runs
  message: Found dtype Float but expected
  when: {torch: "<2.14"}
  reason: Forward accepts a half input with an fp32 target, and backward then raises.

- kernel: torch
  op: attention
  device: cpu
  check: nan_and_inf
  starts_at: {nan_queries: 1}
  reason: With fewer keys than a vector register holds, a query that has a NaN gives zeros.

- kernel: [torch, sdpa_flash_cpu]
  op: attention
  device: cpu
  check: [backward, loss_scale]
  tensor: [key, value]
  profile: one_key_head
  starts_at: {shared_heads: 128}
  reason: The gradients of a shared key head are summed over its query heads in half precision.

- kernel: torch
  op: varlen_attention
  device: cpu
  check: backward
  tensor: [key, value]
  profile: [tall, cancel_queries, longest_queries]
  reason: Gradients are summed over the blocks of queries in half precision.

- kernel: torch
  op: kl_div
  dtype: [fp16, bf16]
  autocast: off
  check: forward
  profile: [close, confident, usual_classes, odd_classes, longest_classes]
  reason: It rounds target * log(target) and target * input before it subtracts them, so a small divergence is lost.

- kernel: torch
  op: kl_div
  dtype: fp16
  autocast: off
  check: forward
  profile: tall
  reason: The sum is stored in fp16 before batchmean divides it, so a sum above 65504 makes the loss inf.
  documented: true
  link: https://docs.pytorch.org/docs/stable/notes/numerical_accuracy.html#extremal-values

- kernel: torch
  op: kl_div
  dtype: fp16
  autocast: off
  check: backward
  tensor: target
  profile: learned_target
  reason: Backward multiplies by a small target and divides by it again, and the product is subnormal in fp16.

- kernel: torch
  op: embedding
  device: cpu
  dtype: [fp16, bf16]
  check: [backward, loss_scale]
  tensor: weight
  profile: [repeated, cancel_rows, usual_rows, odd_rows, longest_rows]
  starts_at: {repeats: 128}
  reason: The gradients of a repeated index are summed in half precision, so 8,192 ones give 256 in bf16.

- kernel: torch
  op: [conv1d, conv2d]
  device: cpu
  check: [backward, loss_scale]
  tensor: weight
  profile: [tall, cancel_batch, usual_batch, long_batch, longest_batch]
  reason: Outside oneDNN, the weight's gradient is summed over the batch in half precision.

- kernel: torch
  op: group_norm
  device: cpu
  dtype: [fp16, bf16]
  check: backward
  profile: offset
  starts_at: {offset: 8}
  reason: With half parameters, the mean saved for backward is rounded to half precision.

- kernel: torch
  op: group_norm
  device: cpu
  dtype: [fp16+fp32, bf16+fp32]
  check: backward
  profile: "*options=no_affine*"
  reason: Without parameters, the mean saved for backward is rounded to half precision, as it is with half ones.

- kernel: &adamw [torch, adamw_foreach, adamw_fused]
  op: adamw
  dtype: [fp16, bf16]
  check: forward
  tensor: distance
  reason: >-
    With half weights, updates and decay below half the weights' spacing are rounded away. Keep fp32 master weights, or use
    an optimizer with stochastic rounding or Kahan summation.

- kernel: *adamw
  op: adamw
  dtype: fp16
  check: forward
  tensor: new_weight
  reason: With fp16 weights the squared gradient underflows in the state, and unless it is fused so does eps. Keep fp32 master weights.

- kernel: adamw_fused
  op: adamw
  device: cpu
  check: strided
  reason: The fused step reads a gradient as if it had the weight's strides.

- kernel: torch
  op: [column_parallel_linear, row_parallel_linear]
  check: [forward, backward, loss_scale]
  tensor: [output, input]
  profile: cancel_ranks
  reason: Each rank's part of a product is rounded to half precision, and the parts are summed so.

- kernel: torch
  op: vocab_parallel_cross_entropy
  dtype: [fp16, bf16]
  autocast: off
  check: [backward, loss_scale]
  profile: [confident, long_rows, longest_rows]
  reason: Backward rounds the target's probability to half precision before it subtracts 1, so a confident token's gradient is lost.

- kernel: torch
  op: grouped_linear
  device: cpu
  check: strided
  profile: "*layout=transposed*"
  when: {torch: "<2.14", native_bf16: true}
  reason: In bf16, the product of a matrix with a single row whose elements are not adjacent is garbage.
