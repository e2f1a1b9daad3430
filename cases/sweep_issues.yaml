# What `conformance sweep` finds in PyTorch. tests/test_sweep_faults.py shows each in plain code.

- kernel: torch_opinfo
  op: [index_add, put]
  check: forward
  reason: Values for one place are added up in half precision.

- kernel: torch_opinfo
  op: index_reduce.mean
  check: [forward, backward]
  reason: Values for one place are added up and counted in half precision.

- kernel: torch_opinfo
  op: [take, nn.functional.pad.replicate_negative]
  check: backward
  reason: The gradients of an element that is read many times are added up in half precision.

- kernel: torch_opinfo
  op: addbmm
  check: forward
  reason: The batch's products are added up in half precision.

- kernel: torch_opinfo
  op: [nn.functional.adaptive_avg_pool3d, nn.functional.interpolate.area]
  check: forward
  reason: A window in three dimensions is added up in half precision.

- kernel: torch_opinfo
  op: nn.functional.bilinear
  check: backward
  reason: The inputs' gradients are summed over the outputs in half precision.

- kernel: torch_opinfo
  op:
    - nn.functional.conv1d
    - nn.functional.conv2d
    - nn.functional.conv3d
    - nn.functional.conv_transpose1d
    - nn.functional.conv_transpose2d
    - nn.functional.conv_transpose3d
  check: [forward, backward]
  reason: Outside oneDNN, the sums over the batch and over the filter's positions are kept in half precision.

- kernel: torch_opinfo
  op: nn.functional.scaled_dot_product_attention
  check: backward
  reason: Gradients are summed over the blocks of queries, and over the heads that share a key, in half precision.

- kernel: torch_opinfo
  op: [nn.functional.batch_norm, nn.functional.group_norm, nn.functional.instance_norm, nn.functional.layer_norm]
  check: backward
  reason: With half parameters, the statistics saved for backward are rounded to half precision.

- kernel: torch_opinfo
  op: nn.functional.nll_loss
  check: [forward, backward]
  reason: The rows' losses, and their weights, are added up in half precision.

- kernel: torch_opinfo
  op: special.i1e
  when: {torch: ">=2.16"}
  check: backward
  reason: The gradient is a difference of terms that are each rounded to half precision, so it loses its digits near zero.

- kernel: torch_opinfo
  op:
    - nn.functional.cross_entropy
    - nn.functional.linear_cross_entropy
    - nn.functional.multilabel_soft_margin_loss
    - masked.mean
    - nanmean
  dtype: fp16
  check: forward
  reason: The sum is stored in fp16 before it is divided, and overflows where the mean would fit.

- kernel: torch_opinfo
  op: [corrcoef, cov, masked.std, masked.var]
  dtype: fp16
  profile: long_*
  check: [forward, backward]
  reason: The sum of squares is stored in fp16 before it is divided, and overflows.

- kernel: torch_opinfo
  op: nn.functional.cosine_embedding_loss
  dtype: fp16
  check: [forward, backward]
  reason: The two squared norms are multiplied in fp16, which overflows once both norms pass 16.

- kernel: torch_opinfo
  op: nn.functional.soft_margin_loss
  dtype: fp16
  check: [forward, backward]
  reason: It takes the exponential in fp16, which overflows for a margin below -11.

- kernel: torch_opinfo
  op: [logaddexp, masked.logaddexp]
  dtype: fp16
  check: backward
  reason: Backward takes an exponential in fp16, so a gradient below about 1e-5 of the upstream one becomes zero.

- kernel: torch_opinfo
  op: [linalg.vector_norm, nn.functional.normalize]
  dtype: fp16
  check: backward
  reason: For an order other than 1 or 2, backward takes powers and quotients in fp16, which overflow.

- kernel: torch_opinfo
  op: [log_softmax, masked.log_softmax]
  check: forward
  reason: The sum of exponentials is stored in half precision, so log-probabilities near zero are lost.

- kernel: torch_opinfo
  op: [grid_sampler_2d, grid_sampler_3d, nn.functional.grid_sample]
  check: [forward, backward]
  reason: Coordinates are worked out in half precision, which moves them by a noticeable part of a pixel.

- kernel: torch_opinfo
  op: cdist
  check: [forward, backward]
  reason: By way of a matrix product, it subtracts squared norms in half precision, so short distances cancel.

- kernel: torch_opinfo
  op: histc
  check: forward
  reason: Bins are chosen and counted in half precision.

- kernel: torch_opinfo
  op: logit
  check: forward
  reason: The bound 1 - eps and the quotient are rounded to half precision before the logarithm.

- kernel: torch_opinfo
  op: matrix_exp
  check: [forward, backward]
  reason: It has no thresholds for half precision, and returns NaN or garbage instead of refusing it.

- kernel: torch_opinfo
  op: linalg.polar
  autocast: [fp16, bf16]
  check: runs
  reason: Under autocast, forward takes a half input, and backward then raises.

- kernel: torch_opinfo
  op: [nn.functional.adaptive_max_pool1d, nn.functional.adaptive_max_pool2d]
  when: {torch: "<2.14"}
  check: [forward, backward]
  reason: The maximum's index passes through half precision, so in a large input the gradient goes to another element.

- kernel: torch_opinfo
  op: nn.functional.smooth_l1_loss
  when: {torch: "<2.14"}
  check: runs
  reason: Forward takes half precision, and backward has no kernel for it.

- kernel: torch_opinfo
  op: [special.i1, special.i1e]
  when: {torch: "<2.16"}
  check: runs
  reason: Forward takes half precision, and backward has no kernel for it.
