ops: [rms_norm, bias_gelu.py]
kernels:
  - name: fused
    op: rms_norm
    target: kernels.py:rms_norm
    supports:
      dtypes: [fp16, bf16, fp16+fp32, bf16+fp32]
      options: {elementwise_affine: [true], dims: [1]}
      sizes: {width: [256, 1024]}
      skip_profiles: [many_rows]
  - name: fused
    op: bias_gelu
    target: kernels.py:bias_gelu
