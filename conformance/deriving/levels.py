"""The values that the search gives to one tensor at a time."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from conformance.deriving.values import Stress, is_filled, some_of, stressed, uniform, varied
from conformance.oracle import random_tensors
from conformance.spec.severity import Severity
from conformance.spec.space import UNDAMPED, VARIED, Level

_CHANNELS_PER_OUTLIER, _OUTLIER = 32, 60
_BLOCK = 32
_TIED_VALUES = 5
DRAWS = "randn"  # the factor for the floats that a function for args quantises


@dataclass(frozen=True)
class Values:
    words: str
    change: Callable[[Tensor], Tensor]
    group: str
    like: tuple[str, ...] = ()
    severity: Severity = "extreme"
    repeats: bool = False

    def level(self, factor: str, name: str, subject: str, settings: Mapping[str, str]) -> Level:
        words = f"{subject} {self.words}"
        return Level(factor, name, words, settings, self.group, self.severity, self.like, repeats_values=self.repeats)


def _stress(**how: float) -> Callable[[Tensor], Tensor]:
    return functools.partial(stressed, stress=Stress(**how))  # type: ignore[arg-type]


def _outliers(t: Tensor) -> Tensor:
    gains = torch.ones(t.shape[-1:].numel())
    gains[torch.randperm(len(gains))[: math.ceil(len(gains) / _CHANNELS_PER_OUTLIER)]] = _OUTLIER
    return t * gains.to(t.device).view(t.shape[-1:])


def _heavy_tails(t: Tensor) -> Tensor:
    return t * random_tensors.drawn(torch.randn, t.shape, t.device).clamp_(-4, 4).mul_(1.25).exp_()


def _flat(t: Tensor) -> Tensor:
    return t.flatten()[:1].expand(t.numel()).view(t.shape)


def _ties(t: Tensor) -> Tensor:
    few = t.flatten()[torch.randint(t.numel(), (_TIED_VALUES,)).to(t.device)].sort().values
    return few[torch.bucketize(t.contiguous(), few).clamp_(max=_TIED_VALUES - 1)]


def _gains(t: Tensor, shape: tuple[int, ...]) -> Tensor:
    return uniform(t, shape).mul_(12).sub_(7).exp2_()


def _by_block(t: Tensor) -> Tensor:
    rows = t.reshape(-1, t.shape[-1:].numel())
    gains = _gains(t, (len(rows), math.ceil(rows.shape[1] / _BLOCK))).repeat_interleave(_BLOCK, 1)
    return t * gains[:, : rows.shape[1]].reshape(t.shape)


def _some_zero_rows(t: Tensor) -> Tensor:
    return t.masked_fill(some_of((*t.shape[:-1], 1) if t.dim() > 1 else t.shape, 0.3, 0.15).to(t.device), 0)


def _cluster(t: Tensor) -> Tensor:
    return t + 3 * t.std(correction=0) * some_of(t.shape[-1:], 0.06, 0).to(t.device)


def _undamped(t: Tensor, spread: float = 0.015) -> Tensor:
    """A decay, or its logarithm, as trained models have them. Any other tensor stays as it is."""
    least, most = t.aminmax()
    top = 0 if most <= 0 else 1 if least >= 0 and most <= 1 else None
    return t if top is None else top - (spread * uniform(t, t.shape) - 0.005).relu()


FLOATS: Mapping[str, Values] = {
    VARIED: Values("is not constant", lambda t: t, VARIED, severity="everyday"),
    "positive": Values("is positive", torch.abs, "offset", severity="everyday"),
    "offset": Values("is around 100", _stress(size=0.5, mean=100.2), "offset", ("offset",)),
    "shifted": Values("is around 8", _stress(size=0.5, mean=8.2), "offset", ("offset",)),
    "negative": Values("is around -120", _stress(size=2, mean=-120), "negative", ("negative",)),
    "lowered": Values("is around -20", _stress(size=2, mean=-20), "negative", ("negative",)),
    "huge": Values("has a magnitude of 100,000", _stress(size=1e5), "large", ("huge",)),
    "large": Values("has a magnitude of 300", _stress(size=300), "large", ("large",)),
    "raised": Values("has a magnitude of 30", _stress(size=30), "large", ("large",)),
    "tiny": Values("has a magnitude of 0.003", _stress(size=3e-3), "tiny", ("tiny",)),
    "minute": Values("has a magnitude of 0.0002", _stress(size=2e-4), "tiny", ("tiny", "minute")),
    "zero_rows": Values("has rows of zeros", _some_zero_rows, "zero_rows", ("zero_rows",)),
    "flat": Values("has one value throughout", _flat, "ties", repeats=True),
    "ties": Values("has many equal values", _ties, "ties", severity="everyday", repeats=True),
    "outliers": Values("has a few channels far above the rest", _outliers, "outliers", ("large",), "everyday"),
    "heavy_tails": Values("has heavy tails", _heavy_tails, "outliers", ("large",), "everyday"),
    "cluster": Values("has its largest values side by side", _cluster, "outliers", ("large",), "everyday"),
    "undamped": Values("is at or just below the top of its range", _undamped, UNDAMPED, severity="everyday"),
    "undecayed": Values(
        "is at the top of its range", functools.partial(_undamped, spread=0), "undecayed", repeats=True
    ),
    "by_row": Values(
        "has rows of very different sizes",
        lambda t: t * _gains(t, (*t.shape[:-1], 1)[: t.dim()]),
        "uneven",
        ("large", "tiny"),
    ),
    "by_block": Values("has blocks of very different sizes", _by_block, "uneven", ("large", "tiny")),
}
MASKS = {
    "all": "is set throughout",
    "none": "is set nowhere",
    "prefix": "is set at the start of each row",
    "suffix": "is set at the end of each row",
    "random": "is set at random",
    "rows": "is set in whole rows",
}
INDICES = {
    "random": "is spread over its whole range",
    "highest": "is at the top of its range",
    "lowest": "is at the bottom of its range",
    "repeated": "repeats itself",
    "ignored": "has many entries that are to be ignored",
    "all_ignored": "has only entries that are to be ignored",
}
CODES = {"highest": "has only its highest codes", "lowest": "has only its lowest codes"}
REPEATING = ("repeated", "highest", "lowest")  # the levels of indices and of codes at which few values are left
OFFSETS = {
    "ragged": "cuts ragged segments",
    "equal": "cuts equal segments",
    "uneven": "cuts one long segment and others of length 1",
    "empty": "cuts empty segments",
}
LENGTHS = {
    "ragged": "is ragged",
    "uneven": "has long entries beside very short ones",
    "full": "is as long as it can be",
    "one": "is 1",
    "blocks": "ends at a multiple of 16, or just past one",
}


def floats_at(tensor: Tensor, level: str) -> Tensor:
    """A mask's fill stays where it is."""
    own = varied(tensor.float(), even_alone=True)
    if level == "holes":
        return own.masked_fill(uniform(own, own.shape) < 0.3, -math.inf)
    if level == "void":  # the last row keeps its values, so that something is left to compare
        rows = torch.arange(own.shape[:-1].numel(), device=own.device).flip(0).view(*own.shape[:-1], 1)
        return own.masked_fill(rows % 2 == 1, -math.inf)
    filled = is_filled(own)
    changed = torch.where(filled, own, FLOATS[level].change(own.masked_fill(filled, 0)))
    return torch.empty_like(tensor, dtype=changed.dtype).copy_(changed)


class Redrawn(TorchFunctionMode):
    """Inside, `randn` gives values at that level. A function that quantises them then gives other codes and scales."""

    def __init__(self, level: str) -> None:
        self._level = level

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        drawn = function(*args, **(kwargs or {}))
        if function in (torch.randn, torch.randn_like) and drawn.dim() > 1 and drawn.numel():
            drawn.detach().copy_(floats_at(drawn.detach(), self._level))
        return drawn


def masks_like(is_set: Tensor) -> list[str]:
    """A mask that pads the rows on one side goes on doing so. A causal one stays as it is."""
    if not is_set.dim() or is_set.all() or not is_set.any():
        return list(MASKS) if is_set.dim() else ["all", "none"]
    steps = is_set.int().diff()
    if not (sides := ["prefix"] * bool((steps <= 0).all()) + ["suffix"] * bool((steps >= 0).all())):
        return list(MASKS)
    is_causal = is_set.dim() > 1 and is_set.shape[-2] > 3 and bool((is_set.sum(-1).diff().abs() == 1).all())
    return [] if is_causal else ["all", "none", *(sides if len(sides) == 1 else ["rows"])]


def mask_at(shape: torch.Size, level: str) -> Tensor:
    """Where it is set."""
    if level in ("prefix", "suffix"):
        is_set = torch.arange(shape[-1]) <= torch.randint(shape[-1], (*shape[:-1], 1))
        return is_set if level == "prefix" else is_set.flip(-1)
    share = {"all": 1, "none": 0}.get(level, 0.6)
    return (torch.rand((*shape[:-1], 1) if level == "rows" else shape) < share).expand(shape)


def codes_at(codes: Tensor, level: str) -> Tensor:
    """Sums of them do not cancel, so a narrow accumulator overflows."""
    distinct: Tensor = codes.unique()
    few = (distinct.flip(0) if level == "highest" else distinct)[: len(distinct) // 8 + 1]
    return few[torch.randint(len(few), codes.shape).to(codes.device)]


def lengths_at(lengths: Tensor, level: str, most: int, generator: torch.Generator) -> Tensor:
    """None becomes 0, which few kernels are meant for."""
    drawn = (torch.rand(lengths.shape, generator=generator) * most).ceil()
    if level == "uneven":
        is_long = torch.randperm(lengths.numel(), generator=generator).view(lengths.shape) % 2 == 0
        drawn = torch.where(is_long, most - drawn // 4, drawn % 8)
    if level == "blocks":
        drawn = (drawn / 16).round().clamp(min=1) * 16 + torch.randint(2, lengths.shape, generator=generator)
    drawn = torch.full_like(drawn, {"full": most, "one": 1}[level]) if level in ("full", "one") else drawn
    return torch.where(lengths < 0, lengths, drawn.clamp(1, most).to(lengths))
