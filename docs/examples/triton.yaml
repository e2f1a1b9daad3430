ops: [rms_norm]
kernels:
  - name: triton
    op: rms_norm
    target: triton_norm.py:rms_norm
    requires: [triton]
    supports: {devices: [cuda]}
  - name: triton_interpreted
    op: rms_norm
    target: triton_norm.py:rms_norm
    requires: [triton]
    env: {TRITON_INTERPRET: "1"}
    # The interpreter's bf16 is broken.
    supports: {devices: [cpu], dtypes: [fp32, fp16, fp16+fp32], autocast: [off, fp16]}
