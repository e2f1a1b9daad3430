# Every op, in the commonest settings: XLA compiles each profile and check, so a cell takes a minute or more.
kernels: [torch, torch_use_bf16]
devices: xla
dtypes: [fp32, fp16, bf16]
autocast: [off, bf16]
exclude:
  - {dtype: [fp16, bf16], autocast: bf16}
  - {world_size: 2, autocast: off}
  # These compile a graph for each step or each sequence, and take some ten minutes a cell.
  - {op: [gru, lstm], dtype: [fp32, fp16]}
  - {op: varlen_attention, autocast: bf16}
