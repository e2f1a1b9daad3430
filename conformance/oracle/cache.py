"""References shared between a run's workers, since many cells and kernels pose the same problem."""

import contextlib
import hashlib
import os
import pickle
from pathlib import Path

import torch

from conformance.oracle.floor import Due, Key, compute_due
from conformance.oracle.problem import Problem

_LARGEST_ENTRY = 2**26  # bytes
_CAPACITY = 2**29


def cached_due(problem: Problem, op_name: str, folder: Path) -> dict[Key, Due]:
    path = folder / _fingerprint(problem, op_name)
    with contextlib.suppress(FileNotFoundError):
        return {key: Due(*map(torch.from_numpy, arrays)) for key, arrays in pickle.loads(path.read_bytes()).items()}
    due = compute_due(problem)
    if sum(each.truth.nbytes + each.variance.nbytes + each.fp32.nbytes for each in due.values()) <= _LARGEST_ENTRY:
        # A full disk, or another worker evicting the same file, only costs time.
        with contextlib.suppress(OSError):
            _make_room(folder)
            arrays = {key: (each.truth.numpy(), each.variance.numpy(), each.fp32.numpy()) for key, each in due.items()}
            draft = path.with_suffix(f".{os.getpid()}")
            draft.write_bytes(pickle.dumps(arrays))
            draft.replace(path)
    return due


def _fingerprint(problem: Problem, op_name: str) -> str:
    """A hash of everything that `compute_due` reads."""
    precision, profile = problem.precision, problem.profile
    upstream = (problem.loss_scale, problem.repeated_upstream)
    rounding = (precision.working, precision.lowered is not None)
    digest = hashlib.sha256(repr((op_name, vars(profile), problem.seed, upstream, rounding)).encode())
    for name, tensor in problem.tensors.items():
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _make_room(folder: Path) -> None:
    entries = sorted(os.scandir(folder), key=lambda entry: entry.stat().st_mtime)
    excess = sum(entry.stat().st_size for entry in entries) - _CAPACITY
    while excess > 0:
        oldest = entries.pop(0)
        excess -= oldest.stat().st_size
        Path(oldest.path).unlink()
