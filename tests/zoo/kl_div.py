"""Drop-ins for F.kl_div."""

import torch

from ._steps import Steps, named_after, rounded, widen
from .registry import faulty, sound


def drop_in(steps):
    def kl_div(input, target, reduction="mean", log_target=False):
        return steps(reduction=reduction, log_target=log_target)(input, target)

    return named_after(steps, kl_div)


def divisor(x, reduction):
    return {"batchmean": len(x), "mean": x.numel()}.get(reduction, 1)


def reduce_terms(terms, reduction):
    return terms if reduction == "none" else terms.sum(-1).sum() / divisor(terms, reduction)


class KlDiv(Steps):
    def output_dtype(self):
        return torch.float32

    def log(self, p):
        return p.masked_fill(p == 0, 1.0).log()

    def both_forms(self, target):
        return (target.exp(), target) if self.log_target else (target, self.log(target))

    def forward(self, x, target):
        p, log_p = self.both_forms(target)
        return reduce_terms(p * (log_p - x), self.reduction), (x, target)

    def input_grad(self, grad, p):
        return -p * (grad / divisor(p, self.reduction))

    def target_slope(self, p, log_ratio):
        return p * (log_ratio + 1) if self.log_target else log_ratio + 1

    def backward(self, grad, x, target):
        p, log_p = self.both_forms(target)
        return self.input_grad(grad, p), self.target_slope(p, log_p - x) * (grad / divisor(x, self.reduction))


@sound("kl_div")
@drop_in
class LogRatio(KlDiv):
    """Subtracts the logarithms before it multiplies, and sums row by row in fp32."""


@sound("kl_div")
class TracedModule(torch.nn.KLDivLoss):
    """Cross entropy less entropy for each element, in fp32 and differentiated by autograd."""

    def forward(self, input, target):
        x, t = widen(input), widen(target)
        terms = t.exp() * (t - x) if self.log_target else -t * x - torch.special.entr(t)
        return reduce_terms(terms, self.reduction)


@faulty("kl_div", "forward")
@drop_in
class EpsInsideLog(KlDiv):
    """Avoids log(0) by adding 1e-6 to the target, which biases the small probabilities of a wide row."""

    def log(self, p):
        return (p + 1e-6).log()


@faulty("kl_div", "forward", dtype="fp16+fp32")
@drop_in
class TargetInInputDtype(KlDiv):
    """Casts an fp32 target to the input's dtype, where small probabilities underflow."""

    def load(self, tensor):
        return widen(tensor.to(self.dtypes[0]))


@faulty("kl_div", "loss_scale", dtype="fp16")
@drop_in
class ScalesStoredGradient(KlDiv):
    """Stores the input's gradient in its dtype before the upstream factor, too late for a loss scale to save it."""

    def input_grad(self, grad, p):
        return rounded(super().input_grad(1.0, p), self.dtypes[0]) * grad


@faulty("kl_div", "backward")
@drop_in
class LogTargetSlopeLacksTerm(KlDiv):
    """With log_target, the target's gradient lacks the term that a softmax before it would cancel."""

    def target_slope(self, p, log_ratio):
        return p * log_ratio if self.log_target else super().target_slope(p, log_ratio)
