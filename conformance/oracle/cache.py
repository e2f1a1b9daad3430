"""References shared between a run's workers, since many cells and kernels pose the same problem."""

import contextlib
import hashlib
import os
import pickle
from pathlib import Path

import torch

from conformance.oracle.floor import Due, Key, compute_due, may_be_rounded
from conformance.oracle.problem import DIFFERENTIABLE, Problem

_LARGEST_ENTRY = 2**26  # bytes
_CAPACITY = 2**29
_SLACK = 2**24  # what a worker may add before it looks at the total
_unaccounted = 0


def cached_due(problem: Problem, op_name: str, folder: Path) -> dict[Key, Due]:
    path = folder / _fingerprint(problem, op_name)
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return {key: Due(*map(torch.from_numpy, arrays)) for key, arrays in pickle.load(file).items()}
    due = compute_due(problem)
    size = sum(each.truth.nbytes + each.variance.nbytes + each.fp32.nbytes for each in due.values())
    if size <= _LARGEST_ENTRY:
        # A full disk, or another worker evicting the same file, only costs time.
        with contextlib.suppress(OSError):
            _make_room(folder, size)
            arrays = {key: (each.truth.numpy(), each.variance.numpy(), each.fp32.numpy()) for key, each in due.items()}
            with (draft := path.with_suffix(f".{os.getpid()}")).open("wb") as file:
                pickle.dump(arrays, file, protocol=5)  # which copies no array
            draft.replace(path)
    return due


def _fingerprint(problem: Problem, op_name: str) -> str:
    """A hash of everything that `compute_due` reads."""
    upstream = (problem.loss_scale, problem.repeated_upstream)
    rounding = (problem.allowance.working, [may_be_rounded(problem, name) for name in problem.named(*DIFFERENTIABLE)])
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
