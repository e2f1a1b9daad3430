# The default matrix: every built-in op, on each built-in kernel that is not slow. See docs/reference/files.md.
dtypes: [fp32, fp16, bf16, fp16+fp32, bf16+fp32] # A+B: inputs in A, parameters in B
autocast: [off, fp16, bf16]
devices: [cpu, cuda, xla]
world_sizes: [1, 2]
