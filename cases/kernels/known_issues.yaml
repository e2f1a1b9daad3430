# Faults of the libraries in catalog.yaml. docs/findings.md names the tests that show each in plain code.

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
  profile: offset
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
  op: [batch_norm, layer_norm]
  device: cpu
  dtype: bf16
  check: backward
  tensor: [input, weight]
  profile: [offset, tall]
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
