kernels:
  [apex, fast_rnnt, flash_attn, liger, warp_rnnt, warprnnt_numba,
   sdpa_cudnn, sdpa_efficient, sdpa_flash, sdpa_flash_cpu, sdpa_math]
devices: [cpu, cuda]
world_sizes: 1
