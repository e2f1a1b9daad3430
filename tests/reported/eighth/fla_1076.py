"""fla-org/flash-linear-attention#1076: the GRPO loss with old log-probabilities negates the objective per token and
then negates the sum again.

Chosen: the fault is as the fix shows it; the batch is one group of generations; it runs eagerly, and autograd supplies
the backward.
"""

import torch


def reference(logps, ref_logps, old_logps, pad_mask, rewards, beta=0.2, epsilon=0.2):
    advantage = ((rewards - rewards.mean()) / (rewards.std() + 1e-8))[:, None]
    ratio, gap = (logps - old_logps).exp(), ref_logps - logps
    surrogate = torch.minimum(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * advantage)
    return (beta * (gap.exp() - gap - 1) - surrogate)[pad_mask].mean()


def _kernel(logps, ref_logps, old_logps, pad_mask, rewards, beta, epsilon, fixed):
    assert logps.shape == ref_logps.shape == old_logps.shape == pad_mask.shape and pad_mask.any()
    assert rewards.shape == logps.shape[:1] and len(rewards) > 1 and epsilon >= 0
    spread, mean = torch.std_mean(rewards.float())
    advantage = ((rewards.float() - mean) / (spread + 1e-8))[:, None].expand_as(logps)[pad_mask]
    new, ref, old = (x.float()[pad_mask] for x in (logps, ref_logps, old_logps))
    ratio = (new - old).exp()
    ratio = torch.where(advantage >= 0, ratio.clamp(max=1 + epsilon), ratio.clamp(min=1 - epsilon))
    per_token = -(advantage * ratio - beta * ((ref - new).expm1() - (ref - new)))
    total = per_token.sum() if fixed else -per_token.sum()
    return (total / len(per_token)).to(logps.dtype)


def bad(logps, ref_logps, old_logps, pad_mask, rewards, beta=0.2, epsilon=0.2):
    return _kernel(logps, ref_logps, old_logps, pad_mask, rewards, beta, epsilon, fixed=False)


def ok(logps, ref_logps, old_logps, pad_mask, rewards, beta=0.2, epsilon=0.2):
    return _kernel(logps, ref_logps, old_logps, pad_mask, rewards, beta, epsilon, fixed=True)


def example():
    torch.manual_seed(0)
    logps = -3 * torch.rand(4, 16) - 0.5
    ref_logps, old_logps = (logps + 0.1 * torch.randn(4, 16) for _ in range(2))
    pad_mask = torch.arange(16) < torch.tensor([[16], [12], [9], [16]])
    return logps.requires_grad_(), ref_logps, old_logps, pad_mask, torch.randn(4)


def _right(kernel, args):
    wide = [a.detach().double().requires_grad_(a.requires_grad) if a.is_floating_point() else a for a in args]
    got, want = kernel(*args), reference(*wide)
    upstream = torch.randn_like(got)
    got = (got, *torch.autograd.grad(got, [a for a in args if a.requires_grad], upstream))
    want = (want, *torch.autograd.grad(want, [a for a in wide if a.requires_grad], upstream.double()))
    return all(torch.allclose(a.double(), b, rtol=1e-5, atol=1e-5) for a, b in zip(got, want))


def trigger():
    assert _right(ok, example())
    assert not _right(bad, example())
