kernels: [scaled_mm, torchao_float8, torchao_mxfp8, torchao_nvfp4]
devices: cpu
world_sizes: 1
