# Every op, in the commonest settings: XLA compiles each profile and check, so a cell takes up to ten minutes.
kernels: [torch, torch_use_bf16]
devices: xla
dtypes: [fp32, fp16, bf16]
autocast: [off, bf16]
exclude:
  - {dtype: [fp16, bf16], autocast: bf16}
  - {world_size: 2, autocast: off}
