"""References shared between a run's workers, since many cells and kernels pose the same problem."""

import contextlib
import hashlib
import os
import pickle
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from conformance.oracle.floor import Due, compute_due
from conformance.oracle.marks import may_be_rounded
from conformance.oracle.problem import DIFFERENTIABLE, Problem
from conformance.oracle.reference import Key
from conformance.spec.op import DerivedOp

_LARGEST_ENTRY = 2**26  # bytes
_CAPACITY = 2**29
_SLACK = 2**24  # what a worker may add before it looks at the total
_unaccounted = 0


def cached_due(problem: Problem, op_name: str, folder: Path) -> dict[Key, Due]:
    path = folder / _fingerprint(problem, op_name)
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return {key: _converted(due, numpy.ndarray, torch.from_numpy) for key, due in pickle.load(file).items()}
    dues = compute_due(problem)
    if (size := _size(dues)) <= _LARGEST_ENTRY:
        # A full disk, or another worker evicting the same file, only costs time.
        with contextlib.suppress(OSError):
            _make_room(folder, size)
            arrays = {key: _converted(due, Tensor, Tensor.numpy) for key, due in dues.items()}
            with (draft := path.with_suffix(f".{os.getpid()}")).open("wb") as file:
                pickle.dump(arrays, file, protocol=5)  # which copies no array
            draft.replace(path)
    return dues


class RememberedDues:
    """For one op in one process, where each workaround poses the same problems again."""

    def __init__(self) -> None:
        self._dues: dict[str, dict[Key, Due]] = {}

    def __call__(self, problem: Problem) -> dict[Key, Due]:
        if (key := _fingerprint(problem, "")) in self._dues:
            return self._dues[key]
        dues = compute_due(problem)
        if _size(dues) + sum(map(_size, self._dues.values())) <= _CAPACITY // 2:
            self._dues[key] = dues
        return dues


def _converted(due: Due, kind: type, convert: Callable[[Any], Any]) -> Due:
    return replace(due, **{name: convert(value) for name, value in vars(due).items() if isinstance(value, kind)})


def _size(dues: dict[Key, Due]) -> int:
    return sum(value.nbytes for due in dues.values() for value in vars(due).values() if isinstance(value, Tensor))


def _fingerprint(problem: Problem, op_name: str) -> str:
    """A hash of everything that `compute_due` reads."""
    upstream = (problem.loss_scale, problem.repeated_upstream, problem.backward, problem.chance, problem.closely)
    rounding = (problem.allowance.working, [may_be_rounded(problem, name) for name in problem.named(*DIFFERENTIABLE)])
    if isinstance(problem.op, DerivedOp) or problem.op.floor == "stepwise":  # the reference then sees the autocast
        op_name += repr((problem.op.floor, problem.allowance.precision, problem.allowance.device))
    digest = hashlib.sha256(repr((op_name, vars(problem.profile), problem.seed, upstream, rounding)).encode())
    for name, tensor in problem.tensors.items():
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _make_room(folder: Path, size: int) -> None:
    global _unaccounted
    _unaccounted += size
    if _unaccounted < _SLACK:
        return
    _unaccounted = 0
    entries = sorted(os.scandir(folder), key=lambda entry: entry.stat().st_mtime)
    excess = sum(entry.stat().st_size for entry in entries) - _CAPACITY
    while excess > 0:
        oldest = entries.pop(0)
        excess -= oldest.stat().st_size
        Path(oldest.path).unlink()
