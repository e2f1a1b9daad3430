"""linkedin/Liger-Kernel#243: the fused linear cross entropy loss accepted label_smoothing but never applied it. The
loss module kept the value but left it out of its call to the autograd function, so the kernel always ran with its
default of zero.

Chosen: rests on the report's text alone. A function stands for the module, with mean reduction and no bias. As in the
real kernel, the rows go in chunks and the gradients are computed during the forward pass; here they stay in fp32.
"""

import torch

from tests.reported.comparing import is_near, with_gradients


def reference(x, weight, target, ignore_index=-100, label_smoothing=0.0):
    logits = x.float() @ weight.float().T
    return torch.nn.functional.cross_entropy(logits, target, ignore_index=ignore_index, label_smoothing=label_smoothing)


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, target, ignore_index, smoothing=0.0):
        (tokens, hidden), vocab = x.shape, weight.shape[0]
        pieces = -(-vocab // hidden)
        chunk = 1 << (-(-tokens // pieces) - 1).bit_length()
        count = int((target != ignore_index).sum())
        total, d_x, d_weight = torch.zeros(()), torch.zeros(x.shape), torch.zeros(weight.shape)
        for start in range(0, tokens, chunk):
            rows = start + (target[start : start + chunk] != ignore_index).nonzero()[:, 0]
            log_p = (x[rows].float() @ weight.float().T).log_softmax(-1)
            hit = (torch.arange(len(rows)), target[rows])
            total -= (1 - smoothing) * log_p[hit].sum()
            if smoothing > 0:
                total -= smoothing * log_p.mean(-1).sum()
            d_logits = log_p.exp() - smoothing / vocab
            d_logits[hit] -= 1 - smoothing
            d_logits /= count
            d_x[rows] = d_logits @ weight.float()
            d_weight += d_logits.T @ x[rows].float()
        ctx.save_for_backward(d_x, d_weight)
        ctx.dtypes = (x.dtype, weight.dtype)
        return total / count

    @staticmethod
    def backward(ctx, d_loss):
        d_x, d_weight = ((g * d_loss).to(dtype) for g, dtype in zip(ctx.saved_tensors, ctx.dtypes))
        return d_x, d_weight, None, None, None


def bad(x, weight, target, ignore_index=-100, label_smoothing=0.0):
    return _FusedLoss.apply(x, weight, target, ignore_index)


def ok(x, weight, target, ignore_index=-100, label_smoothing=0.0):
    assert x.dim() == weight.dim() == 2 and x.shape[1] == weight.shape[1] and x.numel() > 0 and weight.numel() > 0
    assert target.shape == x.shape[:1] and target.dtype == torch.int64 and 0 <= label_smoothing <= 1
    assert ((target == ignore_index) | ((target >= 0) & (target < len(weight)))).all()
    return _FusedLoss.apply(x, weight, target, ignore_index, label_smoothing)


def example():
    torch.manual_seed(0)
    x = torch.randn(32, 64, dtype=torch.bfloat16, requires_grad=True)
    weight = (torch.randn(256, 64) / 8).bfloat16().requires_grad_()
    return x, weight, torch.randint(256, (32,))


def trigger():
    args = example()
    for smoothing in (0.0, 0.1):
        got, want = (with_gradients(fn, args, label_smoothing=smoothing) for fn in (ok, reference))
        assert is_near(got[0], want[0], 1e-5) and all(is_near(a, b, 1e-2) for a, b in zip(got, want))
    got = with_gradients(bad, args, label_smoothing=0.1)
    assert not is_near(got[0], want[0], 1e-4) and not is_near(got[1], want[1], 5e-2)
