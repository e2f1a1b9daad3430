"""vllm-project/vllm#39391: a NaN or +inf among a token's router logits turns its whole softmax into NaN. No comparison
in the argmax loop of topk_softmax then succeeds, so all k slots name expert 0. The fix treats such scores as zero,
which gives experts 0 to k - 1 with no weight.

Chosen: the reference takes over the fix's rule for those rows. Experts are ranked by logit, so that scores which
underflow do not tie.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(gating, k, renormalize):
    wide = gating.to(torch.promote_types(gating.dtype, torch.float32))
    scores = wide.softmax(-1)
    ids = wide.masked_fill(scores.isnan(), 0).sort(dim=-1, descending=True, stable=True).indices[:, :k]
    weights = scores.nan_to_num(0).gather(1, ids)
    if renormalize:
        weights = weights / weights.sum(1, keepdim=True).clamp_min(1e-30)
    return weights, ids.int()


def _kernel(gating, k, renormalize, fixed):
    assert gating.ndim == 2 and gating.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert 1 <= k <= gating.shape[1]
    logits = gating.float()
    scores = (logits - logits.amax(1, keepdim=True)).exp()
    scores = scores / scores.sum(1, keepdim=True)
    broken = ~scores.isfinite()
    if fixed:
        scores = scores.masked_fill(broken, 0)
    rank = logits.double().clamp_min(-1e300).masked_fill(broken, 0 if fixed else torch.nan)
    ids = []
    for _ in range(k):
        # The search starts at expert 0 and moves only to something greater, which NaN never is.
        best = torch.where(rank.isnan().any(1), 0, rank.argmax(1))[:, None]
        rank = rank.scatter(1, best, -torch.inf)
        ids.append(best)
    ids = torch.cat(ids, 1)
    weights = scores.gather(1, ids)
    if renormalize:
        total = weights.sum(1, keepdim=True)
        weights = weights / torch.where(total > 0, total, 1)
    return weights, ids.int()


def bad(gating, k, renormalize):
    return _kernel(gating, k, renormalize, fixed=False)


def ok(gating, k, renormalize):
    return _kernel(gating, k, renormalize, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 64).bfloat16(), 4, True


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-5, atol=1e-7)


def trigger():
    assert _right(ok, example())
    args = example()
    args[0][-2:] = torch.nan
    assert _right(ok, args)
    assert not _right(bad, args)
    assert bad(*args)[1][-1].tolist() == [0, 0, 0, 0]
