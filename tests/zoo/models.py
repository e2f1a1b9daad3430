"""Small whole models for the audit: sound ones, and ones with one mixed-precision fault in a known module.

Each factory returns (model, args, kwargs, loss_fn), the same on every call.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import nn, randint, randn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

D = 32
Seq, Lin = nn.Sequential, partial(nn.Linear, D, D)


class Net(nn.Module):
    """A module whose forward is `code(self, ...)`, and whose attributes are `parts`."""

    def __init__(self, code, **parts):
        super().__init__()
        self.code = code
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.code(self, *args, **kwargs)


def case(build, inputs=lambda: (randn(4, 16, D),), kwargs=dict, loss=None):
    def factory():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return build(), inputs(), kwargs(), loss

    return factory


def around(code, *rest, **parts):
    """A case with `code(x)` as the module "mid", between two linear layers."""
    return case(lambda: sandwich(Net(lambda _, x: code(x))), *rest, **parts)


def sandwich(mid):
    return Net(lambda m, x: m.out(m.mid(m.inp(x))), inp=Lin(), mid=mid, out=Lin())


def shaped(*shape, scale=1.0):
    return lambda: (randn(*shape) * scale,)


def tokens():
    return (randint(50, (4, 16)),)


def mlp(*extra):
    return Seq(nn.Linear(D, 2 * D), nn.GELU(), *extra, nn.Linear(2 * D, D))


def cross_entropy(logits):
    logits = logits.flatten(0, -2).float()
    return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device) % logits.shape[-1])


def resnet():
    def conv(channels):
        return Seq(nn.Conv2d(channels, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))

    body = Seq(conv(8), nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))
    block = Net(lambda m, x: m.relu(m.body(x).add_(x)), body=body, relu=nn.ReLU(inplace=True))
    return Seq(conv(3), nn.MaxPool2d(2), block, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))


def unet():
    down = Seq(nn.Conv2d(3, 8, 3, 2, 1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Dropout2d(0.2))
    up = Seq(nn.ConvTranspose2d(8, 4, 2, 2), nn.InstanceNorm2d(4), nn.PReLU(), nn.AvgPool2d(2), nn.Upsample(12))
    return Net(lambda m, x: m.out(torch.cat([m.up(m.down(x)), x], 1)), down=down, up=up, out=nn.Conv2d(7, 2, 1))


def packed(m, x, lengths):
    out, _ = m.rnn(rnn.pack_padded_sequence(m.inp(x), lengths, batch_first=True, enforce_sorted=False))
    return m.out(rnn.pad_packed_sequence(out, batch_first=True)[0])


def unrolled(m, x):
    state = None
    return torch.stack([state := m.cell(step, state) for step in x.unbind(1)], 1)


def rotary(x, dtype=torch.float32):
    angle = torch.arange(x.shape[-2]).to(dtype)[:, None] * (1e4 ** -torch.linspace(0, 1, x.shape[-1] // 2)).to(dtype)
    cos, sin, (a, b) = angle.cos().to(x), angle.sin().to(x), x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def attention(m, x):
    q, k, v = m.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
    scores = rotary(q) @ rotary(k).mT / q.shape[-1] ** 0.5
    scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return m.out((F.dropout(scores.float().softmax(-1), 0.1).to(v.dtype) @ v).transpose(1, 2).flatten(2))


def rms(x):
    return (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def llama():
    def block():
        norm = Net(lambda m, x: m.weight * rms(x), weight=nn.Parameter(torch.ones(D)))
        attn = Net(attention, qkv=nn.Linear(D, 3 * D), out=Lin())
        return Net(lambda m, x: x + m.mlp(x + m.attn(m.norm(x))), norm=norm, attn=attn, mlp=mlp())

    model = Seq(nn.Embedding(50, D), block(), block(), nn.RMSNorm(D), nn.Linear(D, 50, bias=False))
    model[-1].weight = model[0].weight
    return model


def mixture(m, x):
    x = x.flatten(0, 1)
    weights, chosen = m.gate(x).float().softmax(-1).topk(2)
    out = torch.zeros_like(x)
    for index, expert in enumerate(m.experts):
        rows, slots = torch.where(chosen == index)
        out.index_add_(0, rows, (expert(x[rows]) * weights[rows, slots, None]).to(x.dtype))
    return out


def vae(m, x):
    mean, log_var = m.encode(x).chunk(2, -1)
    z = mean + torch.randn_like(mean) * (log_var / 2).exp()
    return {"x": m.decode(z), "kl": (mean.float() ** 2 + log_var.float().exp() - log_var - 1).mean()}


def drop_path(m, x):
    return x + m.body(x) * x.new_empty(len(x), 1, 1).bernoulli_(0.7) / 0.7


def hooked():
    model = mlp()
    model[0].register_forward_pre_hook(lambda _, args: (args[0] * 2,))
    model[0].register_forward_hook(lambda _, args, out: out + 1)
    model[2].register_full_backward_hook(lambda _, into, out: (into[0] * 0.5,))
    model[2].weight.register_hook(lambda grad: grad * 2)
    return model


@dataclass
class Batch:
    x: torch.Tensor
    extra: dict


def nested(m, batch, *, scale):
    return Batch(m.a(batch.x) * scale, {"more": [m.b(batch.extra["y"]), None], "best": batch.x.argmax(-1)})


def sets_attribute(m, x):
    m.child.context = m.context(x)
    return m.child(x) + m.child.aux


def reads_attribute(m, x):
    m.aux = m.inner(x).tanh()
    return m.aux * m.context


def quantise(m, x):
    code = m.book(torch.cdist(x.float(), m.book.weight.float()[None]).argmin(-1)).to(x.dtype)
    return x + (code - x).detach()


def running_mean(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    m.mean.lerp_(x.detach().mean((0, 1)).to(m.mean.dtype), 1 / m.calls)
    return x - m.mean.to(x.dtype)


def recomputed(reentrant):
    block = Net(lambda m, x: checkpoint(m.body, x, use_reentrant=reentrant), body=mlp(nn.Dropout(0.2)))
    return sandwich(block)


def input_gradient(m, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(m.energy(x).float().sum(), x, create_graph=True)[0]


def fourier_filter(m, x):
    return torch.fft.ifft(torch.fft.fft(x.float()) * m.weight).real.to(x.dtype)


def own_noise(m, x):
    return x + randn(x.shape, generator=m.generator).to(x)


SOUND = {
    "resnet": case(resnet, shaped(8, 3, 12, 12), loss=cross_entropy),
    "resnet_eval": case(lambda: resnet().eval(), shaped(8, 3, 12, 12)),
    "unet": case(unet, shaped(2, 3, 12, 12)),
    "transformer": case(lambda: nn.Transformer(D, 4, 1, 1, 64, batch_first=True), lambda: tuple(randn(2, 2, 8, D))),
    "encoder_eval": case(
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(D, 4, 64, batch_first=True), 2).eval(),
        kwargs=lambda: {"src_key_padding_mask": torch.arange(16) >= torch.tensor([[16], [9], [12], [5]])},
    ),
    "multihead": case(lambda: nn.MultiheadAttention(D, 4, 0.1), lambda: (randn(8, 2, D),) * 3),
    "packed_lstm": case(
        lambda: Net(packed, inp=Lin(), rnn=nn.LSTM(D, D // 2, 2, dropout=0.1, bidirectional=True), out=Lin()),
        lambda: (randn(3, 9, D), torch.tensor([5, 9, 2])),
    ),
    "gru": case(lambda: nn.GRU(D, D, batch_first=True)),
    "unrolled_cell": case(lambda: Net(unrolled, cell=nn.GRUCell(D, D))),
    "llama": case(llama, tokens, loss=cross_entropy),
    "mixture": case(
        lambda: sandwich(Net(mixture, gate=nn.Linear(D, 4), experts=nn.ModuleList(mlp() for _ in range(4)))),
        shaped(8, 64, D),
    ),
    "vae": case(
        lambda: Net(vae, encode=nn.Linear(D, 2 * D), decode=mlp()),
        loss=lambda out: out["x"].float().square().mean() + out["kl"],
    ),
    "stochastic_depth": case(lambda: Seq(*(Net(drop_path, body=mlp()) for _ in range(3)))),
    "weight_norm": case(lambda: sandwich(parametrizations.weight_norm(Lin()))),
    "spectral_norm": case(lambda: sandwich(parametrizations.spectral_norm(Lin()))),
    "spectral_norm_hook": case(lambda: sandwich(nn.utils.spectral_norm(Lin()))),
    "checkpoint": case(lambda: recomputed(False)),
    "checkpoint_reentrant": case(lambda: recomputed(True)),
    "hooks": case(hooked),
    "sparse_embedding": case(lambda: Seq(nn.Embedding(50, D, sparse=True), mlp()), tokens),
    "embedding_bag": case(lambda: Seq(nn.EmbeddingBag(50, D), mlp()), tokens),
    "dataclass": case(
        lambda: Net(nested, a=mlp(), b=Lin()), lambda: (Batch(randn(8, D), {"y": randn(8, D)}),), lambda: {"scale": 2}
    ),
    "attributes": case(lambda: Net(sets_attribute, context=Lin(), child=Net(reads_attribute, inner=Lin()))),
    "traced_by_fx": case(lambda: torch.fx.symbolic_trace(mlp())),
    "frozen": case(lambda: Seq(mlp().requires_grad_(False), Net(lambda m, x: x + m.lora(x), lora=mlp()))),
    "zero_init": case(lambda: sandwich(Net(lambda m, x: x + m.g * m.f(x), f=mlp(), g=nn.Parameter(torch.zeros(D))))),
    "vector_quantiser": case(lambda: sandwich(Net(quantise, book=nn.Embedding(64, D)))),
    "running_mean": case(lambda: sandwich(Net(running_mean, mean=nn.Buffer(torch.zeros(D))))),
    "shared_layer": case(lambda: Seq(*[Seq(Lin(), nn.Tanh())] * 6)),
    "gumbel": around(lambda x: F.gumbel_softmax(x.float()).to(x.dtype)),
    "spectrum": around(lambda x: torch.fft.fft(x.float()).abs().to(x.dtype)),
    "rms_large": around(rms, shaped(4, 16, D, scale=1000)),
    "rotary_long": around(rotary, shaped(1, 1024, D)),
    "input_gradient": case(lambda: Net(input_gradient, energy=mlp())),
    "complex_weight": case(lambda: sandwich(Net(fourier_filter, weight=nn.Parameter(randn(D, dtype=torch.cfloat))))),
    "vmap": case(lambda: Net(lambda m, x: torch.vmap(m.body)(x), body=mlp())),
    "own_generator": case(lambda: sandwich(Net(own_noise, generator=torch.Generator().manual_seed(1)))),
    "random_mask": around(lambda x: x * (torch.rand_like(x) > 0.3)),
    "zero_true_gradient": case(lambda: Seq(Lin(), nn.Softmax(-1)), loss=torch.sum),
}


def running_sum(x):
    total = torch.zeros_like(x[:, 0])
    for step in x.unbind(1):
        total = total + step.abs()
    return total / x.shape[1]


def one_pass_norm(x, shift):
    x = x + shift
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * torch.rsqrt(((x * x).mean(-1, keepdim=True) - mean * mean).abs() + 1e-2)


def naive_rms(x):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)


def moving_average(x):
    state = torch.ones_like(x[:, 0])
    for step in x.unbind(1):
        state = 0.999 * state + 0.001 * step
    return state


class BiasSummedInHalf(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        return x + bias.to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad, sum(grad.flatten(0, -2).unbind())


class GradientByDifference(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * ((x + 0.01).tanh() - (x - 0.01).tanh()) / 0.02


def biased():
    return sandwich(Net(lambda m, x: BiasSummedInHalf.apply(x, m.bias), bias=nn.Parameter(torch.zeros(D))))


def many_calls():
    norm = Net(lambda _, x: naive_rms(x))
    return Net(lambda m, x: sum(m.norm(m.inp(x) * (1000 if i == 7 else 1)) for i in range(12)), inp=Lin(), norm=norm)


def offset(m, x):
    return m.out((m.inp(x) + 100) - 100)


def deep():
    blocks = [Net(lambda m, x: x + m.body(x), body=mlp()) for _ in range(8)]
    blocks[5].body[1] = Net(lambda _, x: F.gelu((x + 16) - 16))
    return Seq(*blocks)


def unscaled_scores(x):
    return (x @ x.mT / D**0.5).softmax(-1) @ x


def differences(x):
    return (x.abs().cumsum(1).diff(dim=1)).to(x.dtype)


def clock(x):
    return x + (torch.arange(x.shape[1]).to(x)[:, None] / 3).sin()


def distances(x):
    x = x + 5
    squares = (x * x).sum(-1)
    return (squares[..., None] + squares[:, None] - 2 * x @ x.mT).repeat(1, 1, 2)


def naive_bce(logits):
    p, target = logits.sigmoid(), (torch.arange(D) % 2).to(logits)
    return -(target * (p + 1e-7).log() + (1 - target) * (1 - p + 1e-7).log()).mean()


def given_context():
    def forward(m, x):
        m.child.context = m.context(x)
        return m.child(x)

    return Net(forward, context=Lin(), child=Net(lambda m, x: offset(m, x) * m.context, inp=Lin(), out=Lin()))


def offset_mixture():
    experts = nn.ModuleList(mlp() for _ in range(4))
    return sandwich(Net(lambda m, x: (mixture(m, x) + 4) - 4, gate=nn.Linear(D, 4), experts=experts))


def offset_batch():
    mid = Net(lambda m, batch: Batch(offset(m, batch.x), {}), inp=Lin(), out=Lin())
    return Net(lambda m, x: m.out(m.mid(Batch(m.inp(x), {})).x), inp=Lin(), mid=mid, out=Lin())


BF16, FP16, LONG = "autocast-bf16", "autocast-fp16", shaped(1, 1024, D)
FAULTY = {
    "sum_in_half": (around(running_sum, LONG), BF16, "mid"),
    "short_sum_in_half": (around(running_sum, shaped(4, 256, D)), FP16, "mid"),
    "one_pass_variance": (around(partial(one_pass_norm, shift=8)), BF16, "mid"),
    "one_pass_variance_mild": (around(partial(one_pass_norm, shift=3)), FP16, "mid"),
    "square_overflows": (around(naive_rms, shaped(4, 16, D, scale=1000)), FP16, "mid"),
    "exp_overflows": (around(lambda x: x.exp() / x.exp().sum(-1, True), shaped(4, 16, D, scale=10)), "fp16", "mid"),
    "scores_overflow": (around(unscaled_scores, shaped(4, 16, D, scale=100)), FP16, "mid"),
    "eps_underflows": (around(lambda x: x.relu() / (x.relu() + 1e-8)), FP16, "mid"),
    "eps_underflows_in_backward": (around(lambda x: ((x * 1e-3) ** 2 + 1e-12).sqrt() * 1e3), FP16, "mid"),
    "log_of_one_minus": (around(lambda x: (1 - x.sigmoid() + 1e-6).log(), shaped(4, 16, D, scale=4)), BF16, "mid"),
    "rotary_in_half": (around(lambda x: rotary(x, x.dtype), LONG), BF16, "mid"),
    "positions_in_half": (around(clock, LONG), "bf16", "mid"),
    "decay_rounds_to_one": (around(moving_average, shaped(2, 256, D)), BF16, "mid"),
    "cumsum_differences": (around(differences, shaped(2, 256, D)), "bf16", "mid"),
    "bf16_inside_fp16": (around(lambda x: x.tanh() if x.itemsize > 2 else x.bfloat16().tanh().to(x)), FP16, "mid"),
    "backward_sums_in_half": (case(biased, LONG, loss=lambda y: (y.float() - 1).square().mean()), BF16, "mid"),
    "backward_cancels": (around(GradientByDifference.apply), BF16, "mid"),
    "one_call_of_many": (case(many_calls), FP16, "norm"),
    "in_root": (case(lambda: Net(offset, inp=Lin(), out=Lin())), BF16, ""),
    "in_container": (case(lambda: sandwich(Net(offset, inp=Lin(), out=Lin()))), BF16, "mid"),
    "deep_and_diluted": (case(deep), BF16, "5.body.1"),
    "expanded_distances": (around(distances), BF16, "mid"),
    "tanh_correction": (around(lambda x: (1 - x.tanh() ** 2 + 1e-6).log(), shaped(4, 16, D, scale=3)), BF16, "mid"),
    "naive_softplus": (around(lambda x: (1 + (x - 5).exp()).log() * 100), BF16, "mid"),
    "reads_an_attribute": (case(given_context), BF16, "child"),
    "in_a_mixture": (case(offset_mixture, shaped(8, 64, D)), BF16, "mid"),
    "takes_a_dataclass": (case(offset_batch), "bf16", "mid"),
    "loss_naive_bce": (case(mlp, shaped(4, 16, D, scale=20), loss=naive_bce), BF16, "(loss)"),
    "loss_overflows": (case(mlp, shaped(4, 64, D, scale=30), loss=lambda y: (y * y).sum()), "fp16", "(loss)"),
    "loss_sums_in_half": (case(mlp, LONG, loss=lambda y: running_sum(y).mean()), "bf16", "(loss)"),
    "loss_log_of_softmax": (case(mlp, loss=lambda y: -(y * 40).softmax(-1).log().mean()), "fp16", "(loss)"),
}
