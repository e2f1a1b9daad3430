ops: [attention, rms_norm, rope, transformers/llama_mlp.py, transformers/llama_rotary.py, transformers/llama_rotary_cast.py]
kernels:
  - transformers
  - &layer
    name: transformers
    op: llama_mlp
    target: transformers/llama_layers.py:mlp
    requires: transformers
    install: pip install transformers
  - {<<: *layer, op: llama_rotary, target: "transformers/llama_layers.py:rotary"}
  - {<<: *layer, op: llama_rotary_cast, target: "transformers/llama_layers.py:rotary_cast"}
devices: cpu
world_sizes: 1
exclude: # for time: one half dtype under the other's autocast
  - {op: &slowest [attention, llama_mlp, llama_rotary, llama_rotary_cast], dtype: [fp16, fp16+fp32], autocast: bf16}
  - {op: *slowest, dtype: [bf16, bf16+fp32], autocast: fp16}
known_issues: transformers/known_issues.yaml
