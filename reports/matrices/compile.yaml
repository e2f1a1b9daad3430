# One setting, since a cell takes minutes to compile.
kernels: compile
devices: cpu
dtypes: bf16
autocast: off
world_sizes: 1
