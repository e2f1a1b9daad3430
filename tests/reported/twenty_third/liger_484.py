"""linkedin/Liger-Kernel#484: the base of the chunked preference losses subtracted the preference term from the language
model's loss. DPO's term is already a loss to minimise, so its value and gradients had the wrong sign. The fix adds the
term, and negates those of the other methods to match.

Chosen: DPO with a reference model, without bias or the language model's loss, and one pair to a chunk.
"""

import torch

from tests.reported.comparing import relative_error, with_gradients

IGNORE, BETA = -100, 0.1


def _mean_log_probability(x, weight, target):
    logits = x @ weight.T
    log_p = logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
    counted = target != IGNORE
    return (log_p.gather(-1, torch.where(counted, target, 0)[..., None])[..., 0] * counted).sum(-1) / counted.sum(-1)


def _pair_losses(x, weight, target, ref_x, ref_weight):
    ratio = _mean_log_probability(x, weight, target) - _mean_log_probability(ref_x, ref_weight, target).detach()
    chosen, rejected = ratio.chunk(2)
    return -torch.nn.functional.logsigmoid(BETA * (chosen - rejected))


def reference(x, weight, target, ref_x, ref_weight):
    """x is [2 * pairs, tokens, hidden], the chosen answers and then the rejected ones."""
    return _pair_losses(x, weight, target, ref_x, ref_weight).mean()


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, target, ref_x, ref_weight, fixed):
        assert len(x) % 2 == 0 and target.shape == x.shape[:2] == ref_x.shape[:2]
        pairs, wide = len(x) // 2, torch.promote_types(x.dtype, torch.float32)
        total, dx, dw = torch.zeros((), dtype=wide), torch.zeros_like(x), torch.zeros_like(weight, dtype=wide)
        for pair in range(pairs):
            rows = [pair, pairs + pair]
            with torch.enable_grad():
                leaves = x[rows].detach().requires_grad_(), weight.detach().requires_grad_()
                preference = _pair_losses(*leaves, target[rows], ref_x[rows], ref_weight).sum() / pairs
                loss = preference if fixed else -preference
                dx[rows], part = torch.autograd.grad(loss, leaves)
            total, dw = total + loss.detach(), dw + part
        ctx.save_for_backward(dx, dw.to(weight.dtype))
        return total

    @staticmethod
    def backward(ctx, grad):
        return *(each * grad for each in ctx.saved_tensors), None, None, None, None


def bad(x, weight, target, ref_x, ref_weight):
    return _Chunked.apply(x, weight, target, ref_x, ref_weight, False)


def ok(x, weight, target, ref_x, ref_weight):
    return _Chunked.apply(x, weight, target, ref_x, ref_weight, True)


def example():
    torch.manual_seed(0)
    x, weight = torch.randn(4, 8, 32, requires_grad=True), (torch.randn(64, 32) * 0.1).requires_grad_()
    return x, weight, torch.randint(64, (4, 8)), torch.randn(4, 8, 32), torch.randn(64, 32) * 0.1


def trigger():
    want = with_gradients(reference, example())
    assert relative_error(with_gradients(ok, example()), want) < 1e-5
    assert relative_error(with_gradients(bad, example()), want) > 1
