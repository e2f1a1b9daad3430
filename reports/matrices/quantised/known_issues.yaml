# tests/test_library_torchao.py and tests/test_library_quantised.py show these in plain code.

- kernel: torchao_float8
  op: quantize
  check: forward
  profile: zero_rows_*
  reason: A row of zeros gets the scale 0, and its codes are NaN.

- kernel: torchao_float8
  op: quantize
  dtype: [fp16, bf16]
  check: forward
  reason: The scale is worked out in the input's dtype, and only then cast to fp32. In fp16, small scales are subnormal.

- kernel: torchao
  op: int8_weights
  dtype: fp16
  check: forward
  reason: The product with the codes is stored in fp16 before it is scaled, so it overflows though the result fits.

- kernel: torchao
  op: float8_weights
  dtype: [fp16, bf16]
  check: runs
  reason: A layer that is cast after it was quantised still dequantises its weight to fp32. Cast it first.

- kernel: bitsandbytes
  op: from_nf4
  check: strided
  reason: dequantize_4bit takes its codes for contiguous.
