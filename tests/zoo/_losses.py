"""Parts shared by the loss kernels, and the autograd plumbing that the recurrent ones borrow."""

import functools

import torch
import torch.distributed as dist
import torch.nn.functional as F

# Stands for log(0) in a lattice, where -inf would give NaN gradients.
LOG_ZERO = -1e30


def as_function(cls):
    """Turn a callable class into a plain function, so that variants can be subclasses."""

    @functools.wraps(cls())
    def kernel(*args, **kwargs):
        return cls()(*args, **kwargs)

    kernel.__name__ = kernel.__qualname__ = cls.__name__
    return kernel


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, kernel, *args):
        ctx.kernel, ctx.arity = kernel, len(args)
        return kernel.forward(ctx, *args)

    @staticmethod
    def backward(ctx, *upstream):
        grads = ctx.kernel.backward(ctx, *upstream)
        grads = grads if isinstance(grads, tuple) else (grads,)
        return None, *grads, *[None] * (ctx.arity - len(grads))


class Fused:
    """An autograd function with overridable methods. Backward may omit trailing Nones."""

    def apply(self, *args):
        return _Dispatch.apply(self, *args)


class Tap(Fused):
    """An identity whose value or gradient passes through a function that autograd cannot see."""

    def __init__(self, value=torch.clone, grad=torch.clone):
        self.value, self.grad = value, grad

    def forward(self, ctx, x):
        return self.value(x)

    def backward(self, ctx, grad):
        return self.grad(grad)


def autocast_dtype(x):
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def ignore_strides(x):
    """Read x as if it were contiguous, unless that would leave its storage."""
    if (x.storage_offset() + x.numel()) * x.element_size() > x.untyped_storage().nbytes():
        return x.clone()
    return x.as_strided((x.numel(),), (1,)).view(x.shape).clone()


def blocks(x, size, fill=0.0):
    """Split the last dimension into blocks, padding the last block."""
    return F.pad(x, (0, -x.shape[-1] % size), value=fill).unflatten(-1, (-1, size))


def max_and_log_sum(x):
    """The two terms of logsumexp over the last dimension; adding them would lose digits."""
    top = x.detach().amax(-1, keepdim=True)
    return top, (x - top).exp().sum(-1, keepdim=True).log()


def online_max_and_log_sum(x, size=1024):
    """The same in one pass over blocks, rescaling the running sum."""
    top = torch.full_like(x[..., :1], torch.finfo(x.dtype).min)
    total = torch.zeros_like(top)
    for block in x.split(size, -1):
        new = torch.maximum(top, block.detach().amax(-1, keepdim=True))
        total = total * (top - new).exp() + (block - new).exp().sum(-1, keepdim=True)
        top = new
    return top, total.log()


def resolve_reduction(size_average, reduce, reduction):
    if size_average is None and reduce is None:
        return reduction
    return "none" if reduce is False else "sum" if size_average is False else "mean"


def reduce_loss(losses, reduction):
    return {"none": torch.clone, "sum": torch.sum, "mean": torch.mean}[reduction](losses)


def check_lengths(name, lengths, batch, low, high):
    if lengths.shape != (batch,) or lengths.min() < low or lengths.max() > high:
        raise ValueError(f"{name} must be {batch} values in [{low}, {high}]")
    return lengths


def below(lengths, size):
    """Mask [batch, size] of the positions inside each length."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def shift(x, by):
    """Move states up by `by` places (down if negative), filling with log(0)."""
    size = x.shape[-1]
    start = max(-by, 0)
    return F.pad(x, (max(by, 0), start), value=LOG_ZERO)[..., start : start + size]


def hold_finished(edges, steps, stay=0.0):
    """Keep each sample in its state once its steps are used up."""
    idle = torch.full_like(edges, LOG_ZERO)
    idle[:, 0] = stay
    return torch.where(below(steps, len(edges)).T[:, None, :, None], edges, idle)


def _either(paths):
    return functools.reduce(torch.logaddexp, paths)


def _walk(edges, final):
    alpha = torch.full_like(edges[0, 0], LOG_ZERO)
    alpha[:, 0] = 0
    alphas = [alpha]
    for step in edges:
        alphas.append(_either(shift(alphas[-1], k) + edge for k, edge in enumerate(step)))
    return alphas, alphas[-1].masked_fill(~final, LOG_ZERO).logsumexp(-1)


class Traced:
    """The log-likelihood of a lattice, in fp32 and differentiated by autograd.

    edges[step, k, sample, s] is the log-weight of moving from state s - k to s. Paths start in
    state 0 and end where final[sample, s] is set.
    """

    def apply(self, edges, final):
        return _walk(edges, final)[1]


class AlphaBeta(Fused):
    """The same in fp64, with gradients from the forward-backward algorithm."""

    def forward(self, ctx, edges, final):
        edges = edges.double()
        alphas, total = _walk(edges, final)
        betas = [torch.zeros_like(alphas[0]).masked_fill(~final, LOG_ZERO)]
        for step in edges[1:].flip(0):
            betas.append(_either(shift(betas[-1] + edge, -k) for k, edge in enumerate(step)))
        alpha, beta = self.store(torch.stack(alphas[:-1])), self.store(torch.stack(betas[::-1]))
        before = torch.stack([shift(alpha, k) for k in range(edges.shape[1])], 1)
        occupancy = (before + edges + beta[:, None] - total[:, None]).exp()
        ctx.save_for_backward(self.drop_impossible(occupancy, total).float())
        return total.float()

    def backward(self, ctx, grad):
        return ctx.saved_tensors[0] * grad[:, None]

    def store(self, table):
        return table

    def drop_impossible(self, occupancy, total):
        return occupancy.masked_fill(total[:, None] < LOG_ZERO / 2, 0)
