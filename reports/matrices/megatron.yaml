kernels: megatron
devices: cpu
autocast: off
world_sizes: [1, 2, 3, 4]
