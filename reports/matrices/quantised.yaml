# torchao's and bitsandbytes' quantised layers and quantisers, as they run on a CPU.
ops:
  [quantize, quantised/int8_weights.py, quantised/int4_weights.py, quantised/float8_weights.py, quantised/nf4_weights.py,
   quantised/fp4_weights.py, quantised/to_mxfp4.py, quantised/to_nvfp4.py, quantised/to_nf4.py, quantised/from_nf4.py,
   quantised/to_int8_rows.py]
kernels:
  - &torchao
    name: torchao
    op: int8_weights
    target: quantised/int8_weights.py:kernel
    requires: torchao
    install: pip install torchao
  - {<<: *torchao, op: int4_weights, target: "quantised/int4_weights.py:kernel"}
  - {<<: *torchao, op: float8_weights, target: "quantised/float8_weights.py:kernel"}
  - {<<: *torchao, op: to_mxfp4, target: "quantised/to_mxfp4.py:kernel", supports: &no_fp16 {dtypes: [fp32, bf16]}}
  - {<<: *torchao, op: to_nvfp4, target: "quantised/to_nvfp4.py:kernel", supports: *no_fp16}
  - <<: *torchao
    name: torchao_mx
    op: quantize
    target: quantised/ao_quantize.py:mx
    supports: {<<: *no_fp16, options: {format: mx, block: null}}
  - <<: *torchao
    name: torchao_float8
    op: quantize
    target: quantised/ao_quantize.py:float8
    supports: {options: {format: fp8, block: null}}
  - &bitsandbytes
    name: bitsandbytes
    op: nf4_weights
    target: quantised/nf4_weights.py:kernel
    requires: bitsandbytes
    install: pip install bitsandbytes
  - {<<: *bitsandbytes, op: fp4_weights, target: "quantised/fp4_weights.py:kernel"}
  - {<<: *bitsandbytes, op: to_nf4, target: "quantised/to_nf4.py:kernel"}
  - {<<: *bitsandbytes, op: from_nf4, target: "quantised/from_nf4.py:kernel"}
  - {<<: *bitsandbytes, op: to_int8_rows, target: "quantised/to_int8_rows.py:kernel"}
dtypes: [fp32, fp16, bf16]
autocast: off
devices: cpu
world_sizes: 1
known_issues: quantised/known_issues.yaml
