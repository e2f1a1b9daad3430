# Faults of the libraries in catalog.yaml. tests/test_library_*.py shows each in plain code.

- kernel: returnn
  op: lstm
  device: cpu
  dtype: fp32
  autocast: fp16
  check: runs
  message: could not create a primitive descriptor
  reason: &onednn Autocast hands oneDNN's LSTM a half dtype that it cannot run on this processor.
  link: https://github.com/pytorch/pytorch/issues/88136

- kernel: returnn
  op: lstm
  device: cpu
  dtype: fp32
  autocast: bf16
  check: runs
  message: could not create a primitive descriptor
  when: {native_bf16: false}
  reason: *onednn
  link: https://github.com/pytorch/pytorch/issues/88136

- kernel: returnn
  op: lstm
  device: cpu
  dtype: bf16+fp32
  autocast: off
  check: runs
  message: could not create a primitive descriptor
  when: {native_bf16: true}
  reason: It passes mixed dtypes to oneDNN unchecked, whose error does not say that they are the cause.

- kernel: returnn
  op: lstm
  device: cpu
  dtype: [fp16, fp16+fp32]
  autocast: bf16
  check: runs
  message: Unexpected floating ScalarType
  reason: &packing It packs its input inside the autocast block, where packing refuses the other half dtype.

- kernel: returnn
  op: lstm
  device: cpu
  dtype: [bf16, bf16+fp32]
  autocast: fp16
  check: runs
  message: Unexpected floating ScalarType
  reason: *packing

- kernel: returnn
  op: lstm
  device: cpu
  dtype: [fp16, bf16, fp16+fp32, bf16+fp32]
  check: backward
  tensor: [weight_hh_l0, bias_ih_l0, bias_hh_l0]
  profile: long
  reason: Outside oneDNN, PyTorch's LSTM sums these gradients over the steps in half precision.

- kernel: returnn
  op: lstm
  device: cpu
  autocast: [fp16, bf16]
  check: runs
  message: [tensor.dtype != raw_tensor.dtype, does not match raw tensor dtype]
  when: &old {returnn: "==1.20240606.203725"}
  reason: It declares its results in the dtypes of its input and states, and raises when autocast gives others.
  link: https://github.com/rwth-i6/returnn/issues/1529

- kernel: returnn
  op: layer_norm
  device: cpu
  dtype: [fp16+fp32, bf16+fp32]
  autocast: off
  check: dtype
  when: *old
  reason: fp32 parameters promote the output to fp32.

- kernel: returnn
  op: layer_norm
  device: cpu
  dtype: [fp16, bf16, fp16+fp32, bf16+fp32]
  check: [forward, backward]
  profile: [offset, offset_wide]
  when: *old
  reason: The mean is rounded to the input's dtype.

- kernel: returnn
  op: layer_norm
  device: cpu
  dtype: [fp16, fp16+fp32]
  check: [forward, backward, loss_scale]
  profile: [wide, large, tiny, zero_rows]
  when: *old
  reason: The variance and its gradient are kept in fp16, where they overflow or underflow.

- kernel: returnn
  op: layer_norm
  device: cpu
  dtype: [fp16, bf16, fp16+fp32, bf16+fp32]
  check: [forward, backward]
  profile: "*options=unbatched*"
  when: {returnn: ">1.20240606.203725"}
  reason: Without a batch dimension the fp32 mean is a scalar, which is rounded to the input's dtype before it is subtracted.

- kernel: warprnnt_numba
  op: rnnt_loss
  device: cpu
  dtype: [fp16, bf16]
  check: [backward, loss_scale]
  tensor: logits
  reason: The lattice is kept in half precision, and the gradient is the exponential of its rounded sums.

- kernel: warprnnt_numba
  op: rnnt_loss
  device: cpu
  dtype: [fp16, bf16]
  check: forward
  profile: [ragged, long]
  reason: The lattice is kept in half precision, which costs the loss a few ulps.

- kernel: warprnnt_numba
  op: rnnt_loss
  device: cpu
  dtype: bf16
  check: forward
  profile: [longest_frames, longest_labels]
  reason: The lattice is kept in bf16, where the loss of a long utterance stops growing.

- kernel: warprnnt_numba
  op: rnnt_loss
  device: cpu
  dtype: fp16
  autocast: [fp16, bf16]
  check: forward
  profile: large_sum
  reason: Under autocast the loss stays in fp16, so a sum over the batch above 65504 is inf.

- kernel: [liger, liger_interpreted]
  op: rms_norm
  check: inputs_untouched
  message: backward overwrites output.grad
  reason: By default, backward writes the input's gradient over the upstream gradient.

- kernel: [liger, liger_interpreted]
  op: cross_entropy
  check: inputs_untouched
  message: forward overwrites input
  reason: Forward writes the gradient over the logits.

- kernel: [liger, liger_interpreted]
  op: cross_entropy
  check: strided
  tensor: input
  message: [with transposed inputs, with sliced inputs]
  reason: For logits whose last stride is not 1, it computes no gradient and backward returns the logits in its place.

- kernel: [liger, liger_interpreted]
  op: cross_entropy
  check: strided
  message: with expanded inputs
  reason: Rows of expanded logits share memory, so each row reads the gradient that another wrote there.

- kernel: liger
  op: cross_entropy
  dtype: fp16
  check: loss_scale
  profile: many_rows
  reason: Forward stores the mean's gradient in fp16, where it is subnormal, before backward applies the loss scale.

- kernel: sdpa_flash_cpu
  op: attention
  check: backward
  profile: [rows_at_1e9, rows_at_min]
  reason: In a row masked wholly with a large finite number, backward takes every attention weight as 1.

- kernel: sdpa_flash_cpu
  op: attention
  check: backward
  profile: [tall, cancel_queries, longest_keys]
  reason: Gradients are summed over the blocks of queries, and of keys, in half precision.

- kernel: compile
  op: attention
  device: cpu
  check: backward
  profile: [rows_at_1e9, rows_at_min]
  reason: In a row masked wholly with a large finite number, backward takes every attention weight as 1.

- kernel: compile
  op: attention
  device: cpu
  check: backward
  profile: [tall, cancel_queries, longest_keys]
  reason: Gradients are summed over the blocks of queries, and of keys, in half precision.

- kernel: compile
  op: attention
  device: cpu
  check: backward
  tensor: [key, value]
  profile: one_key_head
  reason: The gradients of a shared key head are summed over its query heads in half precision.

- kernel: compile
  op: [batch_norm, layer_norm]
  device: cpu
  dtype: bf16
  check: backward
  tensor: [input, weight]
  profile: [offset, offset_wide, tall]
  reason: The mean saved for backward is rounded to half precision.

- kernel: compile
  op: lstm_cell
  device: cpu
  dtype: bf16
  check: runs
  message: CppCompileError
  reason: For some shapes, the C++ that Inductor writes for backward declares a variable twice.

- kernel: compile
  op: lstm_cell
  device: cpu
  check: backward
  tensor: [weight_*, bias_*]
  profile: long
  reason: Autograd sums the parameters' gradients over the steps in half precision.

# Read from apex's source, and shown on a stand-in that casts alike. It has never run here.
- &apex_casts_down
  kernel: apex
  op: [layer_norm, rms_norm]
  dtype: [fp32, bf16, bf16+fp32]
  autocast: fp16
  check: [dtype, forward, backward, loss_scale]
  reason: Under autocast it casts the input and the weights to the autocast dtype, where PyTorch's norms run in fp32.
  link: https://github.com/NVIDIA/apex/blob/master/apex/_autocast_utils.py

- <<: *apex_casts_down
  dtype: [fp32, fp16, fp16+fp32]
  autocast: bf16
  check: [dtype, forward, backward]

- kernel: [sdpa_flash_cpu, compile]
  op: attention
  device: cpu
  check: nan_and_inf
  reason: With fewer keys than a vector register holds, a query that has a NaN gives zeros.

# From here on, Liger's faults were seen under the interpreter. Their causes are in its source, and hold on a GPU too.
- kernel: [liger, liger_interpreted]
  op: [cross_entropy, softmax]
  check: [forward, backward]
  profile: masked_blocks
  reason: When a row's first block is all -inf, the running sum subtracts -inf from -inf and becomes NaN.

- kernel: [liger, liger_interpreted]
  op: add_rms_norm
  check: inputs_untouched
  message: backward overwrites output.grad
  reason: By default, backward writes the input's gradient over the upstream gradient.

- kernel: [liger, liger_interpreted]
  op: embedding
  check: forward
  profile: [padded, padded_last]
  reason: It returns zeros at padding_idx, where nn.Embedding returns that row of the weight.

- kernel: [liger, liger_interpreted]
  op: embedding
  dtype: [fp16, bf16]
  check: backward
  profile: [repeated, "*_rows"]
  reason: The gradients of a repeated index are added up atomically in the weight's dtype.

- kernel: [liger, liger_interpreted]
  op: group_norm
  check: [forward, backward]
  profile: offset
  reason: The variance is the mean square less the squared mean, which cancel.

- kernel: [liger, liger_interpreted]
  op: group_norm
  dtype: [fp16, fp16+fp32]
  check: backward
  tensor: [weight, bias]
  reason: With fp16 inputs, each sample's share of the parameters' gradients is rounded to bf16.

- kernel: [liger, liger_interpreted]
  op: kl_div
  check: backward
  tensor: target
  profile: [learned_target, learned_log_target]
  reason: A target that requires a gradient silently gets none.

- kernel: [liger, liger_interpreted]
  op: linear_cross_entropy
  check: frozen
  message: with input frozen
  reason: With a reduction, it computes the parameters' gradients only if the input requires one.

- kernel: [liger, liger_interpreted]
  op: linear_cross_entropy
  check: second_backward
  reason: Backward scales the saved gradients in place, so a second one scales them twice.

- kernel: [liger, liger_interpreted]
  op: rope
  check: inputs_untouched
  message: [forward overwrites input, backward overwrites output.grad]
  reason: It rotates in place a tensor whose heads lie inside its positions in memory, as a projection leaves them.

- kernel: [liger, liger_interpreted]
  op: swiglu
  check: [inputs_untouched, second_backward]
  message: [backward overwrites gate, backward overwrites up, with backward run twice]
  reason: Backward writes the gradients over its inputs.

- kernel: transformers
  op: rms_norm
  dtype: [fp16+fp32, bf16+fp32]
  autocast: off
  check: dtype
  reason: An fp32 weight promotes the output to fp32.

- &rotate_half
  kernel: transformers
  op: rope
  device: cpu
  dtype: [fp16, fp16+fp32]
  autocast: bf16
  check: runs
  message: Unexpected floating ScalarType
  reason: rotate_half calls torch.cat, which refuses the other half dtype under autocast.

- {<<: *rotate_half, dtype: [bf16, bf16+fp32], autocast: fp16}

- kernel: transformers
  op: attention
  check: [forward, backward]
  profile: empty_rows
  reason: Its mask is finite, so a query that may see no key attends to all of them.

- &half_scores
  kernel: transformers
  op: attention
  dtype: [fp16, bf16, fp16+fp32, bf16+fp32]
  check: [forward, backward]
  profile: [sharp, far_below, far_above, causal_few_keys, odd_batch, usual_keys, odd_keys, longest_keys]
  reason: The scores and their gradients are kept in half precision, where they are rounded or overflow.

- {<<: *half_scores, dtype: fp32, autocast: [fp16, bf16], profile: [sharp, far_below, far_above, causal_few_keys]}

- kernel: torch_fused
  op: grouped_linear
  check: runs
  message: "backward raised RuntimeError: strides should be multiple of 16 bytes"
  reason: Forward takes any out_features, but backward raises unless that many elements fill a multiple of 16 bytes.

- kernel: torch_fused
  op: grouped_linear
  check: strided
  message: backward with the upstream gradient
  error: ["RuntimeError: strides should be multiple of 16 bytes", "RuntimeError: Invalid strides/sizes, got # # for strides and # # for sizes"]
  reason: Backward hands on the upstream gradient as it is, to a kernel that refuses most layouts.

- kernel: torch_fused
  op: grouped_linear
  dtype: [fp16+fp32, bf16+fp32]
  autocast: [fp16, bf16]
  check: runs
  message: to have the same dtype
  reason: grouped_mm has no autocast rule, so it refuses half inputs beside fp32 weights.

- kernel: torch_fused
  op: linear_cross_entropy
  dtype: [fp16, fp16+fp32]
  check: loss_scale
  tensor: [input, weight]
  profile: [many_classes, many_rows]
  reason: Forward stores the gradients in fp16, where they underflow, before backward applies the loss scale.

- kernel: torch_fused
  op: linear_cross_entropy
  dtype: [fp16+fp32, bf16+fp32]
  check: grad_dtype
  tensor: [weight, bias]
  reason: The gradients of fp32 parameters are rounded to the input's dtype.

- kernel: torch_fused
  op: linear_cross_entropy
  dtype: [bf16, bf16+fp32]
  check: [forward, backward]
  tensor: [output, weight]
  profile: "*=*"
  reason: The loss and the weight's gradient are summed over the chunks in bf16, so with many chunks they are percents off.

- kernel: torch_fused
  op: linear_cross_entropy
  dtype: fp16
  check: forward
  profile: "*options=smoothed*"
  reason: With label smoothing it falls back to cross_entropy, which sums all the log-probabilities in fp16 and overflows.

- kernel: torchao_float8
  op: linear
  dtype: [fp16+fp32, bf16+fp32]
  autocast: off
  check: grad_dtype
  tensor: weight
  reason: Outside autocast, the gradient of an fp32 weight is rounded to the input's dtype.

- kernel: torchao_nvfp4
  op: linear
  check: forward
  profile: zeros
  reason: A tensor of zeros gets a per-tensor scale of zero, and dividing by that gives NaN.

- kernel: megatron
  op: vocab_parallel_cross_entropy
  check: [forward, backward]
  profile: smoothed
  reason: Label smoothing takes the mean over one rank's classes for that over all of them.
  link: https://github.com/NVIDIA/Megatron-LM/issues/737

- kernel: megatron
  op: vocab_parallel_cross_entropy
  dtype: fp32
  check: inputs_untouched
  message: forward overwrites input
  reason: Forward works in place on the logits, unless a cast to fp32 has copied them.
