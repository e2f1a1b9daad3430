"""Patterns in an example's tensor on which a kernel may count, and which every other value of it must have too."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.deriving.state import is_constant

_LEAST_SIDE = 4  # of a matrix, or of a mask's row
_FEW_COLUMNS, _MANY_ROWS = 8, 16
_NAMES_SEGMENTS = re.compile(r"(\b|_)(idx|ids?|index|indices)\b", re.IGNORECASE)  # two of them look like padding


@dataclass(frozen=True)
class Pattern:
    restore: Callable[[Tensor], Tensor]
    is_square: bool = False
    pads: bool = False  # it is that of a mask which pads its rows on one side


def pattern_of(name: str, example: Tensor) -> Pattern | None:
    """A constant tensor has none."""
    if not example.dim() or example.numel() < _LEAST_SIDE or example.is_complex():
        return None
    if example.itemsize == 1 and example.dtype != torch.bool:  # codes
        return None
    padding = () if _NAMES_SEGMENTS.search(name) else _of_padding(example)
    found = (*_of_a_square(example), *padding, *_of_columns(example))
    return found[0] if found and not is_constant(example) else None


def _of_a_square(example: Tensor) -> Iterator[Pattern]:
    if example.dim() < 2 or not example.shape[-2] == example.shape[-1] >= _LEAST_SIDE:
        return
    corner = example[..., :_LEAST_SIDE, :_LEAST_SIDE]  # it settles most at no cost
    if any(is_constant(corner[..., part]) for part in _parts_of(corner)[:2]):
        fills = [
            part.flatten()[0].item() if is_constant(part) else None
            for part in (example[..., it] for it in _parts_of(example))
        ]
        if fills[:2] != [None, None]:
            yield Pattern(functools.partial(_triangular, fills), is_square=True)
    if all(torch.equal(each, each.mT) for each in (corner, example)):
        yield Pattern(lambda t: t.where(_parts_of(t)[0], t.mT), is_square=True)


def _of_padding(example: Tensor) -> Iterator[Pattern]:
    row = example[(0,) * (example.dim() - 1)]
    if len(row) < _LEAST_SIDE or example.requires_grad or (row[1:] != row[:-1]).sum() > 1:
        return
    if len(ends := example.unique().tolist()) == 2 and (example.is_floating_point() or ends == [0, 1]):
        for falls in (True, False):
            if torch.equal(_in_order(falls, example), example):
                yield Pattern(functools.partial(_in_order, falls), pads=True)


def _of_columns(example: Tensor) -> Iterator[Pattern]:
    if not example.is_floating_point():
        return
    width = example.shape[-1]
    for repeat in (_halves, _pairs) if width % 2 == 0 else ():
        if all(torch.equal(repeat(each), each) for each in (example[(0,) * (example.dim() - 1)], example)):
            yield Pattern(repeat)  # as a rotary table's do, and a kernel may read one of two
    if width % 4 == 0 and example.numel() >= 4 * _MANY_ROWS:
        rows = example[(0,) * (example.dim() - 1)], example
        if all(((each.unflatten(-1, (-1, 4)) == 0).sum(-1) == 2).all() for each in rows):
            yield Pattern(_two_of_four)
    if width <= _FEW_COLUMNS and example.numel() >= _MANY_ROWS * width:
        pairs = [
            (a, b) for a, b in itertools.permutations(range(width), 2) if (example[..., a] < example[..., b]).all()
        ]
        if pairs:  # such as the corners of boxes
            yield Pattern(functools.partial(_ordered, pairs))


def with_a_whole_end(example: Tensor, mask: Tensor) -> Tensor:
    """A resized mask that pads goes on leaving each row something."""
    mask = mask.clone()
    for end in (each for each in (-1, 0) if is_constant(example[..., each])):
        mask[..., end] = example[..., end].flatten()[0]
    return mask


def _parts_of(matrices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Where they are above the diagonal, below it and on it."""
    rows, columns = (torch.arange(length, device=matrices.device) for length in matrices.shape[-2:])
    return rows[:, None] < columns, rows[:, None] > columns, rows[:, None] == columns


def _triangular(fills: Sequence[float | None], matrices: Tensor) -> Tensor:
    for part, fill in zip(_parts_of(matrices), fills, strict=True):
        matrices = matrices if fill is None else matrices.masked_fill(part, fill)
    return matrices


def _in_order(falls: bool, mask: Tensor) -> Tensor:
    return mask.float().sort(descending=falls).values.to(mask.dtype)


def _halves(table: Tensor) -> Tensor:
    return table[..., torch.arange(table.shape[-1], device=table.device) % ((table.shape[-1] + 1) // 2)]


def _pairs(table: Tensor) -> Tensor:
    return table[..., torch.arange(table.shape[-1], device=table.device) // 2 * 2]


def _two_of_four(weight: Tensor) -> Tensor:
    groups: Tensor = torch.nn.functional.pad(weight, (0, -weight.shape[-1] % 4)).unflatten(-1, (-1, 4))
    return groups.scatter(-1, groups.abs().argsort(-1)[..., :2], 0).flatten(-2)[..., : weight.shape[-1]]


def _ordered(pairs: list[tuple[int, int]], table: Tensor) -> Tensor:
    table = table.clone()
    for columns in (list(each) for each in pairs * 2 if max(each) < table.shape[-1]):
        table[..., columns] = table[..., columns].sort().values
    return table
