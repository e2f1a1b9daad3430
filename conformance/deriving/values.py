"""New values for an example's tensors: of other shapes, and shifted, scaled, zeroed or repeated."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy
import torch
from torch import Tensor

from conformance.oracle import random_tensors

_MOST_LEVELS = 3  # a tensor with no more distinct values is a mask or a label
_MOST_SAMPLES = 2**14
_LONG = 1024
_MASK = 6e4  # beyond this a value is a mask's fill
_MANY_ROWS = 8

Kind = Literal["free", "probabilities", "log_probabilities", "directions", "levels"]


@dataclass(frozen=True)
class Stress:
    """What a derived profile does to the values."""

    size: float | None = None  # their root mean square; with a `mean`, their deviation
    mean: float | None = None
    lift: float = 0.0  # in deviations
    first_only: bool = False  # the other operands stay as they are
    opposed: bool = False  # the other operands' mean has the other sign
    swings: bool = False  # each has a mean, which in the first operand changes sign half way
    masked: bool = False  # whole blocks are
    zero_rows: int = 0
    repeated: bool = False  # of indices
    impossible: bool = False  # half of the probabilities are zero


def kind_of(tensor: Tensor) -> Kind:
    if not tensor.is_floating_point() or not tensor.numel():
        return "levels"
    slack = 4 * max(torch.finfo(tensor.dtype).eps, 1e-5)
    if tensor.dim() and tensor.shape[-1] > 1:
        parts = tensor[(0,) * (tensor.dim() - 1)], tensor  # the first row settles most
        if all(each.min() >= 0 and (each.float().sum(-1) - 1).abs().max() < slack for each in parts):
            return "probabilities"
        if all(each.float().logsumexp(-1).abs().max() < slack for each in parts):
            return "log_probabilities"
        has_many_rows = tensor.numel() >= _MANY_ROWS * tensor.shape[-1]
        if has_many_rows and all((each.float().norm(dim=-1) - 1).abs().max() < slack / 4 for each in parts):
            return "directions"
    few = tensor.numel() > _MOST_LEVELS and len(_sample(tensor).float().unique()) <= _MOST_LEVELS
    return "levels" if few and not tensor.requires_grad else "free"


def resampled(tensor: Tensor, shape: Sequence[int], kind: Kind) -> Tensor:
    """Values that are spread as the example's are."""
    sample = _sample(tensor)
    if kind == "levels" or not (sample.abs() < _MASK).all():
        drawn = sample[torch.randint(len(sample), tuple(shape)).to(sample.device)]
    else:
        # Between the example's own values, which would make many ties.
        ordered = _sorted(sample.float())
        place = uniform(tensor, shape).view(-1).mul_(len(sample) - 1)
        below, steps = place.int(), ordered.diff(append=ordered[-1:])
        drawn = ordered.index_select(0, below).addcmul_(steps.index_select(0, below), place.frac_()).view(tuple(shape))
    return drawn


def _sorted(values: Tensor) -> Tensor:
    """On the CPU, NumPy is far quicker."""
    return torch.from_numpy(numpy.sort(values.numpy())) if values.is_cpu else values.sort().values


def in_the_memory_order_of(example: Tensor, tensor: Tensor) -> Tensor:
    """A kernel may demand it, as one for channels-last does."""
    if example.is_contiguous() or 0 in example.stride() or tensor is example:
        return tensor
    order = sorted(range(example.dim()), key=lambda dim: (-example.stride()[dim], example.shape[dim] == 1))
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def tiled(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The same values, cut short or repeated."""
    for dim, length in enumerate(shape):
        if length != tensor.shape[dim]:
            tensor = tensor.index_select(dim, torch.arange(length, device=tensor.device) % tensor.shape[dim])
    return tensor


def with_impossible_classes(probabilities: Tensor) -> Tensor:
    values = probabilities.float()
    return normalised(values * (values >= values.sort().values[..., values.shape[-1] // 2, None]), "probabilities")


def varied(parameter: Tensor, *, even_alone: bool = False) -> Tensor:
    """Weights that are all 1, and biases that are all 0, hide a kernel that ignores them."""
    if parameter.numel() < 2 - even_alone or parameter.min() != parameter.max():
        return parameter
    level = parameter.float().flatten()[0]
    if level:
        return level * (0.5 + uniform(parameter, parameter.shape))
    return 0.5 * random_tensors.drawn(torch.randn, parameter.shape, parameter.device)


def stressed(tensor: Tensor, stress: Stress) -> Tensor:
    values = tensor.float()
    if stress == Stress():
        return values
    plain = values.abs() < _MASK
    sample = _sample(values)[_sample(plain)].double()
    if not len(sample):
        return values
    mean, size = sample.mean().item(), sample.square().mean().sqrt().item() or 1.0
    deviation = sample.std(correction=0).item() or size
    if stress.size is None:
        changed = values + stress.lift * max(0, deviation - mean) * bool(sample.max() > 0)  # or it has a mean already
    elif stress.mean is None:
        changed = values * (stress.size / size)
    else:
        changed = (values - mean) * (stress.size / deviation) + stress.mean
    changed = torch.where(plain, changed, values)
    if stress.zero_rows and changed.dim():
        rows = torch.arange(
            changed.numel() // changed.shape[-1] if changed.dim() > 1 else len(changed), device=changed.device
        )
        zeroed = (rows < min(stress.zero_rows, len(rows) // 2 or 1)).view(*changed.shape[:-1], -1)
        changed = changed.masked_fill(zeroed, 0)
    return changed


def is_filled(tensor: Tensor) -> Tensor:
    return ~(tensor.abs() < _MASK)


def is_mask(tensor: Tensor) -> bool:
    """Or labels, some of which are to be ignored."""
    if not tensor.dim() or tensor.numel() < 2 or tensor.requires_grad or tensor.is_complex():
        return False
    least = tensor.min().item()
    return tensor.dtype == torch.bool or bool(least < (-_MASK if tensor.is_floating_point() else 0))


def masked(tensor: Tensor, fill: float, labels: Sequence[Tensor] = (), shortest: int = _LONG) -> Tensor:
    """All but the third quarter of its last dimension, if that is long, and the classes that are labels."""
    if not tensor.dim() or (length := tensor.shape[-1]) < shortest:
        return tensor
    hidden = torch.arange(length, device=tensor.device) * 4 // length != 2
    for each in labels:
        hidden[each[(each >= 0) & (each < length)].long()] = False
    return tensor.masked_fill(hidden, fill)


def off_the_padding(labels: Tensor, scores: Tensor) -> Tensor:
    """A label whose score is -inf moves to the highest of its row."""
    is_a_class = (labels >= 0) & (labels < scores.shape[-1])
    own = scores.gather(-1, (labels * is_a_class).long()[..., None])[..., 0]
    return labels.where(~(is_a_class & own.isneginf()), scores.argmax(-1).to(labels.dtype))


def among_the_unmasked(labels: Tensor, classes: int) -> Tensor:
    """Moved into the quarter that `masked` leaves."""
    return torch.where((labels >= 0) & (labels < classes), classes // 2 + labels // 4, labels)


def swung(tensor: Tensor, *, changes_sign: bool) -> Tensor:
    values = tensor.float()
    if not tensor.numel() or max(tensor.shape, default=0) < _LONG or not (values.abs() < _MASK).all():
        return tensor
    values = values + (0.7 * values.std() - values.mean()).clamp(min=0)
    if changes_sign:
        # The first half, so that a running maximum has to rise.
        values.tensor_split(2, values.shape.index(max(values.shape)))[0].neg_()
    return values


def normalised(tensor: Tensor, kind: Kind) -> Tensor:
    """A distribution stays one, and so do rows of unit length."""
    if kind == "directions":
        return torch.nn.functional.normalize(tensor.float(), dim=-1)
    if kind == "probabilities":
        return tensor / tensor.sum(-1, keepdim=True)
    return tensor.log_softmax(-1) if kind == "log_probabilities" else tensor


def some_of(shape: Sequence[int], in_a_run: float, scattered: float) -> Tensor:
    """A mask with those shares of its elements set. The run may fill whole blocks."""
    is_set = torch.rand(tuple(shape)) < scattered
    count = round(is_set.numel() * in_a_run)
    is_set.view(-1)[int(torch.randint(is_set.numel() - count + 1, ())) :][:count] = True
    return is_set


def uniform(like: Tensor, shape: Sequence[int]) -> Tensor:
    return random_tensors.drawn(torch.rand, shape, like.device)


def _sample(tensor: Tensor) -> Tensor:
    flat = tensor.flatten()
    if len(flat) <= _MOST_SAMPLES:
        return flat
    return flat[torch.randint(len(flat), (_MOST_SAMPLES,), generator=torch.Generator().manual_seed(0)).to(flat.device)]
