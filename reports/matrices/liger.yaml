# Liger under Triton's interpreter, which takes milliseconds a row. So the rows are few, the widths are real, and nothing is searched.
ops:
  [add_rms_norm, cross_entropy, embedding, group_norm, kl_div, layer_norm, linear_cross_entropy, rms_norm, rope, softmax, swiglu,
   liger/attn_res.py, liger/dyt.py, liger/fused_ce_tvd.py, liger/geglu.py, liger/jsd.py, liger/llama4_rope.py,
   liger/modulated_rms_norm.py, liger/multi_token_attention.py, liger/poly_norm.py, liger/qwen2vl_mrope.py,
   liger/relu_squared.py, liger/sparsemax.py, liger/tvd.py]
kernels:
  - name: liger_interpreted
    op: add_rms_norm
    supports: &few_rows
      sizes: {rows: [1, 3]}
      skip_profiles: [tall, cancel_rows, many_rows, usual_rows, odd_rows, search]
      skip_checks: other_batches # it makes a batch of 600
  - {name: liger_interpreted, op: layer_norm, supports: *few_rows}
  - {name: liger_interpreted, op: rms_norm, supports: *few_rows}
  - name: liger_interpreted
    op: cross_entropy
    supports: {<<: *few_rows, skip_profiles: [tall, ignored_blocks, many_rows, usual_rows, odd_rows, search]}
  - name: liger_interpreted
    op: embedding
    supports: {skip_profiles: [cancel_rows, longest_rows, long_width, longest_width, search], skip_checks: other_batches}
  - name: liger_interpreted
    op: group_norm
    supports:
      <<: *few_rows
      sizes: {batch: [1, 2], groups: [1, 2], group_size: [1, 3]}
      skip_profiles: [tall, cancel_batch, longest_batch, longest_groups, longest_group_size, search]
  - {name: liger_interpreted, op: kl_div, supports: {<<: *few_rows, skip_profiles: [tall, usual_rows, odd_rows, many_rows, search]}}
  - name: liger_interpreted
    op: linear_cross_entropy
    supports:
      <<: *few_rows
      skip_profiles: [tall, ignored_blocks, cancel_rows, usual_rows, odd_rows, many_rows, many_classes, search]
  - name: liger_interpreted
    op: rope
    supports:
      <<: *few_rows
      sizes: {positions: [1, 3]}
      skip_profiles:
        [usual_batch, odd_batch, long_batch, longest_batch, usual_positions, odd_positions, long_positions, longest_positions, search]
  - name: liger_interpreted
    op: softmax
    supports: {<<: *few_rows, skip_profiles: [many_rows, usual_rows, odd_rows, long_rows, search]}
  - name: liger_interpreted
    op: swiglu
    supports: {<<: *few_rows, skip_profiles: [usual_rows, odd_rows, long_rows, longest_rows, search]}

  - &plain
    name: liger_interpreted
    op: attn_res
    target: conformance.cases.kernels.liger:functional.liger_attn_res
    requires: [liger_kernel, triton]
    install: pip install liger-kernel
    env: {TRITON_INTERPRET: "1"}
    supports: &short {skip_profiles: [usual_rows, odd_rows, long_rows, many_rows, cancel_rows, search], skip_checks: other_batches}
  - {<<: *plain, op: dyt, target: "conformance.cases.kernels.liger:functional.liger_dyt"}
  - {<<: *plain, op: fused_ce_tvd, target: "conformance.cases.kernels.liger:ops.LigerFusedCETVDFunction.apply"}
  - {<<: *plain, op: geglu, target: "conformance.cases.kernels.liger:functional.liger_geglu"}
  - {<<: *plain, op: jsd, target: "conformance.cases.kernels.liger:functional.liger_jsd"}
  - {<<: *plain, op: modulated_rms_norm, target: "conformance.cases.kernels.liger:functional.liger_modulated_rms_norm"}
  - {<<: *plain, op: poly_norm, target: "conformance.cases.kernels.liger:functional.liger_poly_norm"}
  - {<<: *plain, op: relu_squared, target: "conformance.cases.kernels.liger:functional.liger_relu_squared"}
  - {<<: *plain, op: sparsemax, target: "conformance.cases.kernels.liger:functional.liger_sparsemax"}
  - {<<: *plain, op: tvd, target: "conformance.cases.kernels.liger:functional.liger_tvd"}
  - <<: *plain
    op: llama4_rope
    target: conformance.cases.kernels.liger:ops.LigerLlama4RopeFunction.apply
    supports: # it loops over a head in small blocks
      <<: *short
      skip_profiles: [usual_rows, odd_rows, long_rows, many_rows, cancel_rows, long_width, many_width, cancel_width, search]
  - <<: *plain
    op: multi_token_attention
    target: conformance.cases.kernels.liger:functional.liger_multi_token_attention
    supports: {<<: *short, skip_profiles: [usual_rows, odd_rows, search]}
  - <<: *plain
    op: qwen2vl_mrope
    target: conformance.cases.kernels.liger:functional.liger_qwen2vl_mrope
    supports: {<<: *short, skip_profiles: [usual_rows, odd_rows, long_rows, cancel_rows, search]}
dtypes: [fp32, fp16, fp16+fp32]
autocast: [off, fp16]
devices: cpu
world_sizes: 1
exclude:
  # Autocast reaches only the two ops that call PyTorch's matmul or convolution.
  - autocast: fp16
    op:
      [add_rms_norm, attn_res, cross_entropy, dyt, embedding, fused_ce_tvd, geglu, group_norm, jsd, kl_div, layer_norm,
       llama4_rope, modulated_rms_norm, poly_norm, qwen2vl_mrope, relu_squared, rms_norm, rope, softmax, sparsemax, swiglu, tvd]
  - {autocast: fp16, dtype: fp16}
  - {dtype: fp16+fp32, op: [attn_res, modulated_rms_norm, poly_norm, qwen2vl_mrope]} # for time
known_issues: liger/known_issues.yaml
