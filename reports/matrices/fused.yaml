kernels: torch_fused
devices: cpu
world_sizes: 1
