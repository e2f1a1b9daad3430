"""ROCm/TransformerEngine#336: the mean cross entropy and its gradient are divided by the number of all tokens, ignored
ones included.

Chosen: the first of the report's two faults; bf16 logits, as in Llama pre-training.
"""

import torch
import torch.nn.functional as F

op = "cross_entropy"
cell = {"dtype": "bf16", "autocast": "off"}


def _kernel(faulty, input, target, weight, ignore_index, reduction, label_smoothing):
    dtype = torch.float32 if torch.is_autocast_enabled("cpu") else input.dtype
    with torch.autocast("cpu", enabled=False):
        soft = target.is_floating_point()
        weight = None if weight is None else weight.float()
        loss = F.cross_entropy(
            input.float(),
            target.float() if soft else target,
            weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
        if faulty and reduction == "mean" and not soft:
            valid = (target != ignore_index).sum()
            loss = loss * (valid / target.numel()) if valid else loss.nan_to_num(0.0)
        return loss.to(dtype)


def bad(
    input, target, weight=None, size_average=None, ignore_index=-100, reduce=None, reduction="mean", label_smoothing=0.0
):
    return _kernel(True, input, target, weight, ignore_index, reduction, label_smoothing)


def ok(
    input, target, weight=None, size_average=None, ignore_index=-100, reduce=None, reduction="mean", label_smoothing=0.0
):
    return _kernel(False, input, target, weight, ignore_index, reduction, label_smoothing)


def trigger():
    torch.manual_seed(0)
    x, t = torch.randn(16, 50).bfloat16(), torch.randint(50, (16,))
    t[-4:] = -100
    want = F.cross_entropy(x.double(), t)
    assert abs(ok(x, t) / want - 1) < 0.01
    assert abs(bad(x, t) / want - 0.75) < 0.01
