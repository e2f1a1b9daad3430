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
    supports: {devices: [cpu]}
    not_run:
      - {dtype: [bf16, bf16+fp32], reason: the interpreter's bf16 is broken}
      - {autocast: bf16, reason: the interpreter's bf16 is broken}
