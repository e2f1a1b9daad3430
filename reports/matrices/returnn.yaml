kernels: returnn
devices: cpu
world_sizes: 1
