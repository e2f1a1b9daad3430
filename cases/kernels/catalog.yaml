# The built-in kernels; see docs/reference/kernels.md. `supports` holds a library's own limits, never its faults.

# `torch` is a kernel of every op; these are its only limits. XLA unrolls the steps into one graph, and its time to
# compile that grows with their square: over a minute for 128 steps, and `long` has 512.
- {name: torch, op: lstm, supports: {skip_profiles_on: {xla: long}}}
- {name: torch, op: lstm_cell, supports: {skip_profiles_on: {xla: long}}}
- {name: torch, op: vocab_parallel_cross_entropy, supports: &not_xla {devices: [cpu, cuda]}}
- {name: torch, op: column_parallel_linear, supports: *not_xla}
- {name: torch, op: row_parallel_linear, supports: *not_xla}
- {name: torch, op: ring_attention, supports: {devices: cuda}} # context parallelism knows only CUDA's attention kernels

- {name: adamw_foreach, op: adamw, target: "conformance.cases.kernels.optimizers:foreach", supports: *not_xla}
- {name: adamw_fused, op: adamw, target: "conformance.cases.kernels.optimizers:fused", supports: *not_xla}

- &returnn
  name: returnn
  op: lstm
  target: conformance.cases.kernels.returnn_frontend:LSTM
  requires: [returnn, dm-tree]
  install: pip install returnn dm-tree
  supports: {devices: [cpu, cuda], options: {num_layers: 1, bidirectional: false}}
- <<: *returnn
  op: layer_norm
  target: conformance.cases.kernels.returnn_frontend:layer_norm
  supports: {devices: [cpu, cuda], options: {elementwise_affine: true}}

- name: warprnnt_numba
  op: rnnt_loss
  target: conformance.cases.kernels.numba_transducer:rnnt_loss
  requires: [warprnnt_numba, numba]
  install: pip install warprnnt_numba numba
  slow: true
  supports: {devices: [cpu, cuda]}

- &liger
  name: liger
  op: layer_norm
  target: conformance.cases.kernels.liger:layer_norm
  requires: [liger_kernel, triton]
  install: pip install liger-kernel
  not_run: {device: cpu, reason: "it needs a GPU; the kernel liger_interpreted runs it under Triton's interpreter"}
  supports: {devices: [cpu, cuda], options: {dims: 1, elementwise_affine: true}}
- <<: *liger
  op: rms_norm
  target: &liger_rms_norm conformance.cases.kernels.liger:rms_norm
  supports: {devices: [cpu, cuda], options: {dims: 1}}
- <<: *liger
  op: cross_entropy
  target: &liger_cross_entropy conformance.cases.kernels.liger:cross_entropy
  supports: {devices: [cpu, cuda], options: {dims: 2}}
- {<<: *liger, op: add_rms_norm, target: "conformance.cases.kernels.liger:add_rms_norm", supports: &both {devices: [cpu, cuda]}}
- {<<: *liger, op: embedding, target: "conformance.cases.kernels.liger:Embedding", supports: *both}
- {<<: *liger, op: kl_div, target: "conformance.cases.kernels.liger:kl_div", supports: *both}
- {<<: *liger, op: linear_cross_entropy, target: "conformance.cases.kernels.liger:linear_cross_entropy", supports: *both}
- {<<: *liger, op: softmax, target: "conformance.cases.kernels.liger:softmax", supports: *both}
- {<<: *liger, op: swiglu, target: "conformance.cases.kernels.liger:swiglu", supports: *both}
- <<: *liger
  op: group_norm
  target: conformance.cases.kernels.liger:group_norm
  supports: {devices: [cpu, cuda], options: {affine: true}}
- <<: *liger
  op: rope
  target: conformance.cases.kernels.liger:rope
  supports: {devices: [cpu, cuda], options: {interleaved: false}}

# The interpreter takes milliseconds a row, so the tallest profiles and the search would take many minutes a cell.
- &interpreted
  <<: *liger
  name: liger_interpreted
  env: {TRITON_INTERPRET: "1"}
  slow: true
  not_run:
    - &bf16 {dtype: [bf16, bf16+fp32, bf16+fp16, fp16+bf16, fp32+bf16], reason: &broken the bf16 of Triton's interpreter is broken}
    - &bf16_autocast {autocast: bf16, reason: *broken}
  supports: {devices: cpu, skip_profiles: &tallest [tall, cancel_rows, many_rows, search], options: {dims: 1, elementwise_affine: true}}
- <<: *interpreted
  op: rms_norm
  target: *liger_rms_norm
  supports: {devices: cpu, skip_profiles: *tallest, options: {dims: 1}}
- <<: *interpreted
  op: cross_entropy
  target: *liger_cross_entropy
  supports: {devices: cpu, skip_profiles: [tall, ignored_blocks, many_rows, search], options: {dims: 2}}
- <<: *interpreted
  op: add_rms_norm
  target: conformance.cases.kernels.liger:add_rms_norm
  supports: {devices: cpu, skip_profiles: *tallest}
- <<: *interpreted
  op: embedding
  target: conformance.cases.kernels.liger:Embedding
  supports: {devices: cpu, skip_profiles: [longest_rows, search]}
- <<: *interpreted
  op: group_norm
  target: conformance.cases.kernels.liger:group_norm
  not_run: [*bf16, *bf16_autocast, {dtype: fp16, reason: "its backward casts bf16 to fp16, which Triton's interpreter cannot"}]
  supports: {devices: cpu, skip_profiles: [tall, cancel_batch, longest_batch, search], options: {affine: true}}
- <<: *interpreted
  op: kl_div
  target: conformance.cases.kernels.liger:kl_div
  supports: {devices: cpu, skip_profiles: [tall, many_rows, search]}
- <<: *interpreted
  op: linear_cross_entropy
  target: conformance.cases.kernels.liger:linear_cross_entropy
  # To scale the weight's gradient, it runs a program for each class.
  supports: {devices: cpu, skip_profiles: [tall, ignored_blocks, cancel_rows, many_rows, many_classes, search]}
- <<: *interpreted
  op: rope
  target: conformance.cases.kernels.liger:rope
  supports:
    devices: cpu
    skip_profiles: [long_batch, longest_batch, long_positions, longest_positions, search]
    options: {interleaved: false}
- <<: *interpreted
  op: softmax
  target: conformance.cases.kernels.liger:softmax
  supports: {devices: cpu, skip_profiles: [many_rows, long_rows, search]}
- <<: *interpreted
  op: swiglu
  target: conformance.cases.kernels.liger:swiglu
  supports: {devices: cpu, skip_profiles: [long_rows, longest_rows, search]}

- &transformers
  name: transformers
  op: rms_norm
  target: conformance.cases.kernels.llama:RMSNorm
  requires: transformers
  install: pip install transformers
  slow: true
  supports: {options: {dims: 1, elementwise_affine: true}}
- <<: *transformers
  op: rope
  target: conformance.cases.kernels.llama:rope
  supports: {options: {interleaved: false}}
- <<: *transformers
  op: attention
  target: conformance.cases.kernels.llama:attention
  supports: {skip_profiles: rows_at_inf} # its masks hold the dtype's minimum, never -inf

# Older releases of torch lack these functions. The wrapper then does not import, and its cells are not_run.
- &fused
  name: torch_fused
  op: linear_cross_entropy
  target: conformance.cases.kernels.torch_chunked:linear_cross_entropy
  slow: true
  supports: {devices: [cpu, cuda]}
- <<: *fused
  op: grouped_linear
  target: conformance.cases.kernels.torch_grouped:grouped_linear
  # Each row of its operands must start at a multiple of 16 bytes.
  supports: {devices: [cpu, cuda], skip_cells: {below_sm: 80}, sizes: {in_features: [8, 48, 72, 768, 1032, 8192]}}

- name: scaled_mm
  op: linear
  target: conformance.cases.kernels.scaled_mm:linear
  products: fp8
  slow: true
  supports: {devices: cpu, backward: false}
- &torchao
  name: torchao_float8
  op: linear
  target: conformance.cases.kernels.ao_linear:float8
  products: fp8
  requires: torchao
  install: pip install torchao
  slow: true
  supports: {devices: cpu}
- <<: *torchao
  name: torchao_mxfp8
  target: conformance.cases.kernels.ao_linear:mxfp8
  products: mxfp8
  supports: {devices: cpu, dtypes: [fp32, bf16], autocast: off}
- <<: *torchao
  name: torchao_nvfp4
  target: conformance.cases.kernels.ao_linear:nvfp4
  products: nvfp4
  supports: {devices: cpu, dtypes: [fp32, bf16], autocast: off, backward: false}

- name: megatron
  op: vocab_parallel_cross_entropy
  target: conformance.cases.kernels.megatron_loss:cross_entropy
  requires: megatron-core
  install: pip install megatron-core
  slow: true
  supports: *not_xla

# PyPI's apex is an unrelated package, so these require the CUDA extension. Off CUDA, apex does not run its kernels.
- &apex
  name: apex
  op: layer_norm
  target: conformance.cases.kernels.apex_norms:FusedLayerNorm
  requires: fused_layer_norm_cuda
  install: APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install --no-build-isolation git+https://github.com/NVIDIA/apex
  supports: {devices: cuda, options: {bias: true}}
- <<: *apex
  op: rms_norm
  target: conformance.cases.kernels.apex_norms:FusedRMSNorm
  supports: {devices: cuda}

- &flash
  name: flash_attn
  op: attention
  target: conformance.cases.kernels.flash:attention
  requires: [flash_attn, flash_attn_2_cuda]
  install: pip install flash-attn --no-build-isolation
  supports: {devices: cuda, dtypes: [fp16, bf16], skip_cells: &ampere {below_sm: 80}, options: {attn_mask: none}}
- <<: *flash
  op: varlen_attention
  target: conformance.cases.kernels.flash:varlen_attention
  supports: {devices: cuda, dtypes: [fp16, bf16], skip_cells: *ampere}
- <<: *flash
  op: rope
  target: conformance.cases.kernels.flash_rotary:rope
  requires: [flash_attn, flash_attn_2_cuda, triton]
  supports: {devices: cuda, dtypes: [fp32, fp16, bf16]} # its tables must have the input's dtype

- name: warp_rnnt
  op: rnnt_loss
  target: conformance.cases.kernels.warp_transducer:rnnt_loss
  requires: [warp_rnnt, pkg_resources] # which setuptools 82 dropped
  install: pip install 'setuptools<82' pybind11 && pip install warp-rnnt --no-build-isolation
  supports: {devices: cuda, dtypes: fp32}

- name: fast_rnnt
  op: rnnt_loss
  target: conformance.cases.kernels.fast_transducer:rnnt_loss
  requires: fast_rnnt
  # On its own it takes C++14, too old for torch, and pybind11 2.6, too old for Python 3.11.
  install: >-
    git clone --depth 1 --branch v3.0.1 https://github.com/pybind/pybind11 &&
    FT_CMAKE_ARGS="-DFT_BUILD_TESTS=OFF -DCMAKE_CXX_STANDARD=20 -DPYBIND11_FINDPYTHON=OFF
    -DFETCHCONTENT_SOURCE_DIR_PYBIND11=$PWD/pybind11" pip install fast_rnnt --no-build-isolation
  supports: {devices: [cpu, cuda], dtypes: fp32, skip_profiles: degenerate} # it asserts that no target is empty

- {name: sdpa_math, op: attention, target: "conformance.cases.kernels.sdpa:math", supports: {devices: [cpu, cuda]}}
- name: sdpa_flash
  op: attention
  target: conformance.cases.kernels.sdpa:flash
  supports:
    devices: cuda
    skip_cells: &half_on_ampere [{dtype: fp32, autocast: off}, *ampere]
    options: {attn_mask: none}
    skip_profiles: causal_cross # its causal mask must be square
# The same switch picks another kernel on the CPU, which has none of those limits.
- {name: sdpa_flash_cpu, op: attention, target: "conformance.cases.kernels.sdpa:flash", supports: {devices: cpu}}
- name: sdpa_efficient
  op: attention
  target: conformance.cases.kernels.sdpa:efficient
  supports:
    devices: cuda
    skip_cells:
      - {below_sm: 80, autocast: bf16}
      - {below_sm: 80, autocast: off, dtype: [bf16, bf16+fp32, bf16+fp16]}
- name: sdpa_cudnn
  op: attention
  target: conformance.cases.kernels.sdpa:cudnn
  supports: {devices: cuda, skip_cells: *half_on_ampere}

# Dynamo cannot capture the other four ops.
- &compile
  name: compile
  op: attention
  target: conformance.cases.kernels.compiled:attention
  requires: setuptools # Inductor imports it
  install: pip install setuptools
  slow: true
  supports: {devices: [cpu, cuda]}
- {<<: *compile, op: batch_norm, target: "conformance.cases.kernels.compiled:BatchNorm1d"}
- {<<: *compile, op: cross_entropy, target: "conformance.cases.kernels.compiled:cross_entropy"}
- {<<: *compile, op: dropout, target: "conformance.cases.kernels.compiled:dropout"}
- {<<: *compile, op: layer_norm, target: "conformance.cases.kernels.compiled:layer_norm"}
- {<<: *compile, op: linear, target: "conformance.cases.kernels.compiled:linear"}
- {<<: *compile, op: log_softmax, target: "conformance.cases.kernels.compiled:log_softmax"}
- {<<: *compile, op: lstm_cell, target: "conformance.cases.kernels.compiled:LSTMCell"}
- {<<: *compile, op: mse_loss, target: "conformance.cases.kernels.compiled:mse_loss"}
- {<<: *compile, op: rms_norm, target: "conformance.cases.kernels.compiled:rms_norm"}

# Stock PyTorch, under the switch that makes XLA store fp32 tensors in bf16.
- name: torch_use_bf16
  op: linear
  target: torch.nn.functional:linear
  requires: torch_xla
  install: pip install torch_xla
  env: {XLA_USE_BF16: "1"}
  slow: true
  supports: {devices: xla, dtypes: fp32, autocast: off}
