"""Drop-ins for F.dropout and nn.Dropout."""

import itertools

import torch
import torch.distributed as dist
from torch import nn

from ._steps import Steps, named_after, rounded, world_size
from .registry import faulty, sound


def drop_in(steps):
    def dropout(input, p=0.5, training=True, inplace=False):
        return steps(p=p, training=training).run(input, inplace)

    return named_after(steps, dropout)


def draw_seed():
    return torch.randint(2**62, ())


class Dropout(Steps):
    """Compares fp32 uniforms with p, and saves the mask."""

    def run(self, x, inplace):
        if not 0 <= self.p <= 1:
            raise ValueError(f"dropout probability has to be between 0 and 1, but got {self.p}")
        if not self.active():
            return x
        return x.copy_(self(x)) if inplace else self(x)

    def active(self):
        return self.training and self.p > 0

    def mask(self, x):
        return torch.rand(x.shape, device=x.device) >= self.p

    def gain(self):
        return 1 / (1 - self.p) if self.p < 1 else 0.0

    def apply(self, x, mask):
        return x * mask * self.gain()

    def forward(self, x):
        mask = self.mask(x)
        return self.apply(x, mask), (mask,)

    def backward(self, grad, mask):
        return (self.apply(grad, mask),)


class Seeded(Dropout):
    """Saves a seed and draws the mask again in backward."""

    def seed(self):
        return draw_seed()

    def uniforms(self, count, seed):
        return torch.rand(count, generator=torch.Generator().manual_seed(int(seed)))

    def seeded_mask(self, x, seed):
        return (self.uniforms(x.numel(), seed) >= self.p).view(x.shape).to(x.device)

    def forward(self, x):
        seed = self.seed()
        return self.apply(x, self.seeded_mask(x, seed)), (seed,)

    def backward(self, grad, seed):
        return (self.apply(grad, self.seeded_mask(grad, seed)),)


@sound("dropout")
@drop_in
class RedrawsMask(Seeded):
    """Saves a seed instead of the mask."""


@sound("dropout")
@drop_in
class IntegerThreshold(Dropout):
    """Compares 32 random bits with a threshold, and holds the gain in the input's dtype."""

    def mask(self, x):
        return torch.randint(2**32, x.shape, device=x.device) >= round(self.p * 2**32)

    def gain(self):
        return rounded(torch.tensor(super().gain(), dtype=torch.float64), self.dtypes[0]).item()


@sound("dropout")
class SavedMaskModule(nn.Dropout):
    """A module that saves its mask and rounds once."""

    def forward(self, input):
        return Dropout(p=self.p, training=self.training).run(input, self.inplace)


@faulty("dropout", "mask")
class IgnoresEvalModule(nn.Dropout):
    """Never passes self.training on, so that it drops in eval mode too."""

    def forward(self, input):
        return Dropout(p=self.p, training=True).run(input, self.inplace)


@faulty("dropout", "mask")
@drop_in
class ByteThreshold(Dropout):
    """Spends one random byte on each element, which rounds the rate to a multiple of 1/256."""

    def mask(self, x):
        return torch.randint(256, x.shape, device=x.device) >= round(self.p * 256)


@faulty("dropout", "mask")
@drop_in
class DividesByZero(Dropout):
    """Gives NaN at p = 1."""

    def apply(self, x, mask):
        return x * mask / (1 - self.p)


@faulty("dropout", "gain", dtype="fp16")
@drop_in
class GainInBf16(Dropout):
    """Holds the gain in bf16 for both half dtypes."""

    def gain(self):
        gain = super().gain()
        return torch.tensor(gain).bfloat16().item() if self.dtypes[0].itemsize == 2 else gain


@faulty("dropout", "mask_pattern")
@drop_in
class CounterWraps(Seeded):
    """Counts elements in 16 bits, so that the mask repeats every 65536."""

    def uniforms(self, count, seed):
        return super().uniforms(min(count, 2**16), seed)[torch.arange(count) % 2**16]


@faulty("dropout", "mask_fresh")
@drop_in
class NeverAdvances(Seeded):
    """Reads the generator's seed without advancing it, so that every call has the same mask."""

    def seed(self):
        return torch.tensor(torch.initial_seed() % 2**62)


@faulty("dropout", "mask_fresh", world_size=2)
@drop_in
class SharesSeedAcrossRanks(Seeded):
    """Takes rank 0's seed, as tensor parallelism would, so that every rank has the same mask."""

    def seed(self):
        seed = draw_seed()
        if world_size() > 1:
            dist.broadcast(seed, 0)
        return seed


@faulty("dropout", "backward")
@drop_in
class OtherMaskInBackward(Seeded):
    """Draws backward's mask from the counter as forward left it, not as forward found it."""

    def backward(self, grad, seed):
        return super().backward(grad, seed + grad.numel())


@faulty("dropout", "checkpoint")
@drop_in
class PrivateCounter(Seeded):
    """Advances a counter of its own, which checkpointing cannot rewind for the recomputation."""

    calls = itertools.count()

    def seed(self):
        return torch.tensor((torch.initial_seed() * 1_000_003 + next(self.calls)) % 2**62)


@faulty("dropout", "no_grad")
@drop_in
class NoGradMeansEval(Dropout):
    """Drops nothing while gradients are disabled, even in training mode."""

    def active(self):
        return super().active() and torch.is_grad_enabled()


@faulty("dropout", "mask_at_zero")
@drop_in
class MaskFromOutput(Dropout):
    """Saves no mask, and takes a zero in the output for a dropped element."""

    def forward(self, x):
        y, _ = super().forward(x)
        return y, (y != 0,)
