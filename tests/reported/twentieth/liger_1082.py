"""linkedin/Liger-Kernel#1082: the fused linear GRPO loss did not multiply each token's loss by the importance-sampling
ratio that corrects for vLLM's sampling, so its gradient norm was about a hundred times that of TRL's own path.

Chosen: only this difference, which the report names as the main one; the faulty twin accepts the ratio and ignores it;
no KL term; chunks of two sequences; the example passes no ratio. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error


def reference(hidden, weight, tokens, mask, advantages, old_logps, sampling_ratio=None, epsilon=0.2):
    logps = (hidden.float() @ weight.float().T).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    ratio, advantage = (logps - old_logps).exp(), advantages[:, None]
    loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * advantage)
    if sampling_ratio is not None:
        loss = loss * sampling_ratio
    return ((loss * mask).sum(-1) / mask.sum(-1).clamp(min=1)).mean()


def _kernel(hidden, weight, tokens, mask, advantages, old_logps, sampling_ratio, epsilon, fixed):
    assert hidden.shape[:2] == tokens.shape == mask.shape == old_logps.shape and advantages.shape == tokens.shape[:1]
    share = mask.float() / mask.float().sum(-1, keepdim=True).clamp(min=1) / len(mask)
    if fixed and sampling_ratio is not None:
        share = share * sampling_ratio
    wide, total = weight.float(), 0
    chunks = zip(*(t.split(2) for t in (hidden.float(), tokens, advantages[:, None], old_logps, share)))
    for rows, picked, advantage, old, part in chunks:
        ratio = ((rows @ wide.T).log_softmax(-1).gather(-1, picked[..., None])[..., 0] - old).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * advantage)
        total = total - (gain * part).sum()
    return total


def bad(hidden, weight, tokens, mask, advantages, old_logps, sampling_ratio=None, epsilon=0.2):
    return _kernel(hidden, weight, tokens, mask, advantages, old_logps, sampling_ratio, epsilon, False)


def ok(hidden, weight, tokens, mask, advantages, old_logps, sampling_ratio=None, epsilon=0.2):
    return _kernel(hidden, weight, tokens, mask, advantages, old_logps, sampling_ratio, epsilon, True)


def example():
    torch.manual_seed(0)
    hidden, weight, tokens = torch.randn(4, 16, 32), torch.randn(128, 32) / 6, torch.randint(128, (4, 16))
    old_logps = (hidden @ weight.T).log_softmax(-1).gather(-1, tokens[..., None])[..., 0] + torch.randn(4, 16) / 10
    mask = (torch.arange(16) < torch.tensor([16, 12, 9, 14])[:, None]).float()
    return hidden.requires_grad_(), weight.requires_grad_(), tokens, mask, torch.randn(4), old_logps


def _results(function, args):
    """The outputs and their gradients under seeded cotangents."""
    torch.manual_seed(1)
    outs = function(*args)
    outs = outs if isinstance(outs, tuple) else (outs,)
    leaves = [a for a in args if torch.is_tensor(a) and a.requires_grad]
    return *outs, *torch.autograd.grad(outs, leaves, [torch.randn(o.shape).to(o.dtype) for o in outs])


def trigger():
    assert relative_error(_results(ok, example()), _results(reference, example())) < 1e-5
    args = *example(), torch.rand(4, 16) / 50
    assert relative_error(_results(ok, args), _results(reference, args)) < 1e-5
    assert relative_error(_results(bad, args), _results(reference, args)) > 10
