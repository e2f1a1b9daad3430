# For each op: a drop-in's signature, its tensors' layouts, and a placeholder body that passes.
attention:
  signature: query, key, value, attn_mask=None, is_causal=False, scale=None
  layouts: |
    query: (batch, heads, queries, head_size). key, value: (batch, heads, keys, head_size).
    attn_mask broadcasts to (batch, heads, queries, keys): boolean (True takes part) or additive.
    Returns the shape of query.
  body: |
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        output = F.scaled_dot_product_attention(*wide(query, key, value, attn_mask), is_causal=is_causal, scale=scale)
    return output.to(query.dtype)
batch_norm:
  base: BatchNorm1d
  signature: input
  layouts: |
    Built as (num_features, eps=, momentum=, [affine, track_running_stats]).
    input: (batch, channels) or (batch, channels, length). Returns the same shape.
    Keep the names weight, bias, running_mean and running_var.
  body: |
    mean, variance, weight, bias = wide(self.running_mean, self.running_var, self.weight, self.bias)
    training = self.training or mean is None
    output = F.batch_norm(input.float(), mean, variance, weight, bias, training, self.momentum, self.eps)
    if self.training and mean is not None:
        self.running_mean, self.running_var = mean.to(self.running_mean), variance.to(self.running_var)
    return output.to(input.dtype)
cross_entropy:
  signature: input, target, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0.0
  layouts: |
    input: logits, (rows, classes) or (rows, classes, length). target: int64 class indices, without the classes dimension.
    weight: (classes,). Returns a scalar, or the shape of target for reduction="none".
  body: |
    options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
    return F.cross_entropy(input.float(), target, *wide(weight), **options)
ctc_loss:
  signature: log_probs, targets, input_lengths, target_lengths, blank=0, reduction="mean", zero_infinity=False
  layouts: |
    log_probs: (frames, batch, classes), after log_softmax. targets: (batch, labels), padded. Both lengths: (batch,).
    Returns a scalar, or (batch,) for reduction="none". "mean" first divides each loss by its target's length.
  body: |
    return F.ctc_loss(log_probs.float(), targets, input_lengths, target_lengths, blank, reduction, zero_infinity)
dropout:
  signature: input, p=0.5, training=True
  layouts: |
    input: (rows, width). Returns the same shape, with kept values scaled by 1 / (1 - p).
  body: |
    return F.dropout(input.float(), p, training).to(input.dtype)
gru:
  base: GRU
  signature: input, hx=None
  layouts: |
    Built as (input_size, hidden_size, [num_layers, bias, batch_first, bidirectional]).
    input: (steps, batch, features), batch first if asked, or a PackedSequence. hx: (layers × directions, batch, hidden).
    Returns (output, h_n). Keep PyTorch's parameter names, such as weight_ih_l0, and its gate order: r, z, n.
  body: &recurrent |
    state = dict(zip(self.state_dict(), wide(*self.parameters())))
    sizes = self.input_size, self.hidden_size, self.num_layers
    plain = torch.nn.{base}(*sizes, self.bias, self.batch_first, bidirectional=self.bidirectional, device="meta")
    arguments, dtype = tree_map_only(torch.Tensor, lambda t: wide(t)[0], (input, hx)), input.data.dtype
    result = torch.func.functional_call(plain, state, arguments)
    return tree_map_only(torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, result)
layer_norm:
  signature: input, normalized_shape, weight=None, bias=None, eps=1e-5
  layouts: |
    input: (..., *normalized_shape). weight, bias: normalized_shape, or None. Returns the shape of input.
  body: |
    return F.layer_norm(input.float(), normalized_shape, *wide(weight, bias), eps).to(input.dtype)
linear:
  signature: input, weight, bias=None
  layouts: |
    input: (..., in_features). weight: (out_features, in_features). bias: (out_features,), or None.
    Returns (..., out_features).
  body: |
    return F.linear(*wide(input, weight, bias)).to(input.dtype)
log_softmax:
  signature: input, dim=-1
  layouts: |
    input: two or three dimensions, normalised along dim. Returns the same shape.
  body: |
    return F.log_softmax(input.float(), dim).to(input.dtype)
lstm:
  base: LSTM
  signature: input, hx=None
  layouts: |
    Built as (input_size, hidden_size, [num_layers, bias, batch_first, bidirectional]).
    input: (steps, batch, features), batch first if asked, or a PackedSequence.
    hx: (h_0, c_0), each (layers × directions, batch, hidden). Returns (output, (h_n, c_n)).
    Keep PyTorch's parameter names, such as weight_ih_l0, and its gate order: i, f, g, o.
  body: *recurrent
lstm_cell:
  base: LSTMCell
  signature: input, hx=None
  layouts: |
    Built as (input_size, hidden_size, [bias]). input: (batch, features). hx: (h, c), each (batch, hidden).
    Returns (h, c). Keep the names weight_ih, weight_hh, bias_ih and bias_hh, and the gate order i, f, g, o.
    With half parameters autograd itself sums the steps' gradients in half, so the matrix leaves those cells out.
  supports: "{dtypes: [fp32, fp16+fp32, bf16+fp32]}"
  body: |
    h, c = wide(*hx) if hx else [input.new_zeros(len(input), self.hidden_size).float()] * 2
    gates = F.linear(*wide(input, self.weight_ih, self.bias_ih)) + F.linear(*wide(h, self.weight_hh, self.bias_hh))
    i, f, g, o = gates.chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return (o.sigmoid() * c.tanh()).to(input.dtype), c.to(input.dtype)
mse_loss:
  signature: input, target, reduction="mean"
  layouts: |
    input, target: (rows, width); both get a gradient. Returns a scalar, or that shape for reduction="none".
  body: |
    return F.mse_loss(*wide(input, target), reduction=reduction)
rms_norm:
  signature: input, normalized_shape, weight=None, eps=1e-5
  layouts: |
    input: (..., *normalized_shape). weight: normalized_shape, or None. Returns the shape of input.
  body: |
    return F.rms_norm(input.float(), normalized_shape, *wide(weight), eps).to(input.dtype)
rnnt_loss:
  signature: logits, targets, logit_lengths, target_lengths, blank, reduction
  layouts: |
    logits: (batch, frames, labels + 1, classes), before log_softmax. targets: int32, (batch, labels).
    Both lengths: int32, (batch,). blank is never negative. Returns a scalar, or (batch,) for reduction="none".
  body: |
    options = {"blank": blank, "reduction": reduction}
    return torchaudio.functional.rnnt_loss(logits.float(), targets, logit_lengths, target_lengths, **options)
