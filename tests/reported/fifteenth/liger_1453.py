"""linkedin/Liger-Kernel#1453: for 0 < beta < 1 the Triton JSD kernel mixes the two distributions as probabilities and
takes the log of the mixture. Where both underflow in fp32 (log-probabilities below about -104) it forms 0 * -inf, and
the loss is NaN.

Chosen: interior beta only, no ignored rows, and a row in one block. The results are the loss and its gradient with
respect to the student, in fp32.
"""

import math

import torch


def reference(log_q, log_p, beta):
    x, y = (t.to(torch.promote_types(t.dtype, torch.float32)) for t in (log_q, log_p))
    log_m = torch.stack([x + math.log1p(-beta), y + math.log(beta)]).logsumexp(0)
    student, teacher = (torch.where(t == -torch.inf, 0, t.exp() * (t - log_m)) for t in (x, y))
    return ((1 - beta) * student + beta * teacher).sum() / len(x), (1 - beta) * student / len(x)


def _kernel(log_q, log_p, beta, fixed):
    assert log_q.ndim == 2 and log_q.shape == log_p.shape and log_q.numel() > 0 and 0 < beta < 1
    assert all(t.dtype in (torch.float16, torch.bfloat16, torch.float32) for t in (log_q, log_p))
    x, y = log_q.float(), log_p.float()
    if fixed:
        log_m = torch.logaddexp(x + math.log1p(-beta), y + math.log(beta))
        q, p = (1 - beta) * x.exp(), beta * y.exp()
        grad = torch.where(q == 0, 0, q * (x - log_m))
        loss = grad + torch.where(p == 0, 0, p * (y - log_m))
    else:
        top = torch.maximum(x, y).amax(1, keepdim=True)
        q, p = (1 - beta) * (x - top).exp() * top.exp(), beta * (y - top).exp() * top.exp()
        log_m = (p + q).log()
        loss, grad = p * y + q * x - (p + q) * log_m, q * (x - log_m)
    return (loss / len(x)).sum(), grad / len(x)


def bad(log_q, log_p, beta):
    return _kernel(log_q, log_p, beta, fixed=False)


def ok(log_q, log_p, beta):
    return _kernel(log_q, log_p, beta, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(8, 512).log_softmax(-1), torch.randn(8, 512).log_softmax(-1), 0.5


def _right(kernel, args):
    want = reference(*(a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in args))
    pairs = zip(kernel(*args), want, strict=True)
    return all(a.shape == b.shape and torch.allclose(a.double(), b.double(), rtol=1e-4, atol=1e-7) for a, b in pairs)


def trigger():
    assert _right(ok, example())
    student, teacher = torch.randn(2, 8, 512)
    student[:, 7] = teacher[:, 7] = -120
    args = student.log_softmax(-1), teacher.log_softmax(-1), 0.5
    assert _right(ok, args)
    assert not _right(bad, args)
