# tests/test_library_liger.py shows each of these in plain code.

- kernel: liger_interpreted
  op: geglu
  check: [inputs_untouched, second_backward]
  message: [backward overwrites gate, backward overwrites up, with backward run twice]
  reason: Backward writes the gradients over its inputs.

- kernel: liger_interpreted
  op: geglu
  dtype: fp16
  check: backward
  tensor: gate
  profile: far_below
  reason: The upstream gradient times up overflows fp16 before the closed gate's zero multiplies it, which gives NaN.

- kernel: liger_interpreted
  op: jsd
  dtype: fp16
  check: loss_scale
  profile: many_width
  reason: Forward stores the gradient in fp16, where it is subnormal, before backward applies the loss scale.

- kernel: liger_interpreted
  op: [llama4_rope, qwen2vl_mrope]
  check: inputs_untouched
  message: [forward overwrites query, forward overwrites key, backward overwrites output]
  reason: It rotates in place a tensor whose heads lie inside its positions in memory, as a projection leaves them.

- kernel: liger_interpreted
  op: [modulated_rms_norm, poly_norm]
  check: inputs_untouched
  message: backward overwrites output.grad
  reason: By default, backward writes the input's gradient over the upstream gradient.

- kernel: liger_interpreted
  op: relu_squared
  check: nan_and_inf
  message: with nan in input
  reason: tl.maximum drops a NaN, so the output there is zero.

- kernel: liger_interpreted
  op: dyt
  dtype: fp16+fp32
  check: grad_dtype
  tensor: [alpha, bias]
  reason: The gradients of an fp32 alpha and bias are rounded to the input's dtype.

- kernel: liger_interpreted
  op: fused_ce_tvd
  check: [forward, backward]
  profile: masked_width
  reason: When a row's first block is all -inf, the running sum subtracts -inf from -inf and becomes NaN.

- kernel: liger_interpreted
  op: multi_token_attention
  autocast: fp16
  check: runs
  message: expected scalar type Half but found Float
  reason: Under autocast its convolution runs in half precision, and backward then mixes that with the fp32 weight.
