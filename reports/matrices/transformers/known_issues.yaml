# tests/test_library_llama.py shows this in plain code.

- kernel: transformers
  op: llama_rotary_cast
  dtype: [fp16, bf16]
  check: forward
  reason: The frequencies are a buffer, which a cast of the model rounds, and the position multiplies that error.
