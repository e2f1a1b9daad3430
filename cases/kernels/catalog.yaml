# Other libraries' kernels; see docs/libraries.md. `supports` holds a library's own limits, never its faults.

known_issues: known_issues.yaml

exclude:
  # These back ends take half precision only, but autocast lowers fp32 for them. `supports` cannot say that.
  - {kernel: [sdpa_flash, sdpa_cudnn], dtype: fp32, autocast: off}

kernels:
  # install: pip install returnn dm-tree
  - name: returnn
    op: lstm
    target: conformance.cases.kernels.returnn_frontend:LSTM
    requires: [returnn, dm-tree]
    supports:
      options: {num_layers: [1], bidirectional: [false]}
  - name: returnn
    op: layer_norm
    target: conformance.cases.kernels.returnn_frontend:layer_norm
    requires: [returnn, dm-tree]
    supports:
      options: {elementwise_affine: [true]}

  # install: pip install warprnnt_numba numba
  - name: warprnnt_numba
    op: rnnt_loss
    target: conformance.cases.kernels.numba_transducer:rnnt_loss
    requires: [warprnnt_numba, numba]
    supports:
      devices: [cpu, cuda]

  # install: pip install liger-kernel
  - name: liger
    op: layer_norm
    target: conformance.cases.kernels.liger:layer_norm
    requires: [liger_kernel, triton]
    supports:
      devices: [cuda]
      options: {dims: [1], elementwise_affine: [true]}
  - name: liger
    op: rms_norm
    target: conformance.cases.kernels.liger:rms_norm
    requires: [liger_kernel, triton]
    supports:
      devices: [cuda]
      options: {dims: [1]}
  - name: liger
    op: cross_entropy
    target: conformance.cases.kernels.liger:cross_entropy
    requires: [liger_kernel, triton]
    supports:
      devices: [cuda]
      options: {dims: [2]}

  # install: pip install liger-kernel
  # The interpreter's bf16 is broken. It also takes milliseconds a row, so the tallest profiles would take minutes.
  - name: liger_interpreted
    op: layer_norm
    target: conformance.cases.kernels.liger:layer_norm
    requires: [liger_kernel, triton]
    env: {TRITON_INTERPRET: "1"}
    supports:
      devices: [cpu]
      dtypes: [fp32, fp16, fp16+fp32]
      autocast: [off, fp16]
      skip_profiles: [tall, many_rows]
      options: {dims: [1], elementwise_affine: [true]}
  - name: liger_interpreted
    op: rms_norm
    target: conformance.cases.kernels.liger:rms_norm
    requires: [liger_kernel, triton]
    env: {TRITON_INTERPRET: "1"}
    supports:
      devices: [cpu]
      dtypes: [fp32, fp16, fp16+fp32]
      autocast: [off, fp16]
      skip_profiles: [tall, many_rows]
      options: {dims: [1]}
  - name: liger_interpreted
    op: cross_entropy
    target: conformance.cases.kernels.liger:cross_entropy
    requires: [liger_kernel, triton]
    env: {TRITON_INTERPRET: "1"}
    supports:
      devices: [cpu]
      dtypes: [fp32, fp16, fp16+fp32]
      autocast: [off, fp16]
      skip_profiles: [tall, many_rows]
      options: {dims: [2]}

  # install: APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install --no-build-isolation git+https://github.com/NVIDIA/apex
  # PyPI's apex is an unrelated package, so these require the CUDA extension. Off CUDA, apex does not run its kernels.
  - name: apex
    op: layer_norm
    target: conformance.cases.kernels.apex_norms:FusedLayerNorm
    requires: [fused_layer_norm_cuda]
    supports:
      devices: [cuda]
      options: {bias: [true]}
  - name: apex
    op: rms_norm
    target: conformance.cases.kernels.apex_norms:FusedRMSNorm
    requires: [fused_layer_norm_cuda]
    supports:
      devices: [cuda]

  # install: pip install flash-attn --no-build-isolation
  - name: flash_attn
    op: attention
    target: conformance.cases.kernels.flash:attention
    requires: [flash_attn, flash_attn_2_cuda]
    supports:
      devices: [cuda]
      dtypes: [fp16, bf16]
      options: {attn_mask: [none]}

  # install: pip install warp-rnnt --no-build-isolation
  - name: warp_rnnt
    op: rnnt_loss
    target: conformance.cases.kernels.warp_transducer:rnnt_loss
    requires: [warp_rnnt]
    supports:
      devices: [cuda]
      dtypes: [fp32]

  # install: pip install fast_rnnt --no-build-isolation
  - name: fast_rnnt
    op: rnnt_loss
    target: conformance.cases.kernels.fast_transducer:rnnt_loss
    requires: [fast_rnnt]
    supports:
      devices: [cpu, cuda]
      dtypes: [fp32]
      skip_profiles: [degenerate]  # it asserts that no target is empty

  # install: pip install torch
  - name: sdpa_math
    op: attention
    target: conformance.cases.kernels.sdpa:math
    supports:
      devices: [cpu, cuda]
  - name: sdpa_flash
    op: attention
    target: conformance.cases.kernels.sdpa:flash
    supports:
      devices: [cuda]
      options: {attn_mask: [none]}
      skip_profiles: [causal_cross]  # its causal mask must be square
  # The same switch picks another kernel on the CPU, which has none of those limits.
  - name: sdpa_flash_cpu
    op: attention
    target: conformance.cases.kernels.sdpa:flash
    supports:
      devices: [cpu]
  - name: sdpa_efficient
    op: attention
    target: conformance.cases.kernels.sdpa:efficient
    supports:
      devices: [cuda]
  - name: sdpa_cudnn
    op: attention
    target: conformance.cases.kernels.sdpa:cudnn
    supports:
      devices: [cuda]

  # install: pip install torch
  # Inductor needs a C++ compiler on the CPU, and Triton on CUDA. Dynamo cannot capture the other four ops.
  - name: compile
    op: attention
    target: conformance.cases.kernels.compiled:attention
    supports:
      devices: [cpu, cuda]
  - name: compile
    op: batch_norm
    target: conformance.cases.kernels.compiled:BatchNorm1d
    supports:
      devices: [cpu, cuda]
  - name: compile
    op: cross_entropy
    target: conformance.cases.kernels.compiled:cross_entropy
    supports:
      devices: [cpu, cuda]
  - name: compile
    op: dropout
    target: conformance.cases.kernels.compiled:dropout
    supports:
      devices: [cpu, cuda]
  - name: compile
    op: layer_norm
    target: conformance.cases.kernels.compiled:layer_norm
    supports:
      devices: [cpu, cuda]
  - name: compile
    op: linear
    target: conformance.cases.kernels.compiled:linear
    supports:
      devices: [cpu, cuda]
  - name: compile
    op: log_softmax
    target: conformance.cases.kernels.compiled:log_softmax
    supports:
      devices: [cpu, cuda]
  - name: compile
    op: lstm_cell
    target: conformance.cases.kernels.compiled:LSTMCell
    supports:
      devices: [cpu, cuda]
  - name: compile
    op: mse_loss
    target: conformance.cases.kernels.compiled:mse_loss
    supports:
      devices: [cpu, cuda]
  - name: compile
    op: rms_norm
    target: conformance.cases.kernels.compiled:rms_norm
    supports:
      devices: [cpu, cuda]
