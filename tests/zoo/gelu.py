"""Drop-ins for F.gelu."""

import math

import torch

from ._steps import Steps, named_after, rounded, widen
from .registry import faulty, sound

SLOPE, CUBIC = math.sqrt(2 / math.pi), 0.044715


def drop_in(steps):
    def gelu(input, approximate="none"):
        return steps(tanh=approximate == "tanh")(input)

    return named_after(steps, gelu)


class Gelu(Steps):
    def square(self, x):
        return x * x

    def logit(self, x):
        return 2 * SLOPE * x * (1 + CUBIC * self.square(x))

    def cdf(self, x):
        return self.logit(x).sigmoid() if self.tanh else (-x * math.sqrt(0.5)).erfc() / 2

    def density(self, x):
        if self.tanh:
            return self.cdf(x) * self.cdf(-x) * 2 * SLOPE * (1 + 3 * CUBIC * self.square(x))
        return (-self.square(x) / 2).exp() * (SLOPE / 2)

    def forward(self, x):
        return x * self.cdf(x), (x,)

    def backward(self, grad, x):
        return [grad * (self.cdf(x) + x * self.density(x))]


@sound("gelu")
@drop_in
class KeepsTail(Gelu):
    """Uses erfc and the sigmoid, which do not cancel for negative inputs."""


@sound("gelu")
class TracedModule(torch.nn.GELU):
    """The textbook formulas in fp32, differentiated by autograd."""

    def forward(self, input):
        x = widen(input)
        odd = (SLOPE * (x + CUBIC * x**3)).tanh() if self.approximate == "tanh" else (x * math.sqrt(0.5)).erf()
        return (x / 2 * (1 + odd)).to(input.dtype)


@faulty("gelu", "backward", dtype="fp16")
@drop_in
class SquareOverflows(Gelu):
    """Squares in the input's dtype, so the tanh form's gradient is NaN from 256 on."""

    def square(self, x):
        return torch.where(rounded(x * x, self.dtypes[0]).isinf(), math.inf, x * x)


@faulty("gelu", "backward")
@drop_in
class BackwardAlwaysExact(Gelu):
    """Differentiates the erf form even when forward used tanh."""

    def backward(self, grad, x):
        return Gelu(tanh=False).backward(grad, x)


@faulty("gelu", "nan_and_inf")
@drop_in
class ShortcutSwallowsNan(Gelu):
    """Returns zero unless x > -15, a test that NaN fails too."""

    def forward(self, x):
        y, saved = super().forward(x)
        return torch.where(x > -15, y, 0.0), saved


@faulty("gelu", "forward")
@drop_in
class VectorPathDropsTail(Gelu):
    """Past 4,096 elements it loads eight at a time, and never writes the remainder."""

    def forward(self, x):
        y, saved = super().forward(x)
        y = y.contiguous()
        if y.numel() > 4096:
            y.view(-1)[y.numel() // 8 * 8 :] = 0
        return y, saved
