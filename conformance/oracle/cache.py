"""No reference is worked out twice, and no result compared twice, though many cells pose the same problem."""

import contextlib
import hashlib
import operator
import sqlite3
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import diskcache
import numpy
import torch
from cachetools import LRUCache
from torch import Tensor

from conformance.oracle.compare import Error
from conformance.oracle.expected import Expected, Results, Value
from conformance.oracle.floor import ExpectedTensors
from conformance.oracle.marks import may_be_rounded
from conformance.oracle.problem import Problem
from conformance.oracle.reference import Key

_IN_MEMORY = 2**28  # bytes
_PER_ELEMENT = 24  # of a problem's operands, bytes that are set aside for it
_ON_DISK = 2**29
_LARGEST_FILE = 2**26
_WORTH_WRITING = 2**22  # bytes for each second that they took, if no other kernel is to read them
_SMALL = 4096
_DISK_TROUBLE = (OSError, sqlite3.OperationalError, diskcache.Timeout)  # a full disk only costs time


class Cache:
    """A process's recent results. With a folder, it shares them with the other processes of a run."""

    def __init__(self, folder: Path | None = None, memory: int = _IN_MEMORY) -> None:
        self._recent: LRUCache[str, tuple[Any, int]] = LRUCache(memory, getsizeof=operator.itemgetter(1))
        self._disk = None
        with contextlib.suppress(*_DISK_TROUBLE):
            self._disk = diskcache.Cache(folder, size_limit=_ON_DISK, sqlite_synchronous=0) if folder else None
        self.others_follow = True  # kernels in other processes, which will meet the same problems

    def expected(self, problem: Problem, op_name: str = "") -> Expected:
        room = self._recent.maxsize - _PER_ELEMENT * problem.elements
        while self._recent.currsize > max(room, 0):
            self._recent.popitem()
        # No other cell is likely to pose a searched input.
        if problem.profile.is_searched or not problem.place.is_host or (room < 0 and self._disk is None):
            return Expected(problem)
        return _Cached(problem, fingerprint(problem, op_name), self)

    def get(self, key: str, compute: Callable[[], Value], size: Callable[[Value], int] = lambda _: _SMALL) -> Value:
        value: Value
        if key in self._recent:
            value, _ = self._recent[key]
            return value
        stored, started = None if self._disk is None else self._disk.get(key), time.process_time()
        taken = size(value := compute() if stored is None else stored)
        is_dear = taken <= max(_SMALL, _WORTH_WRITING * (time.process_time() - started))
        if stored is None and self._disk is not None and taken <= _LARGEST_FILE and (is_dear or self.others_follow):
            with contextlib.suppress(*_DISK_TROUBLE):
                self._disk[key] = value
        if taken <= self._recent.maxsize // 2:
            self._recent[key] = value, taken
        return value

    def __contains__(self, key: str) -> bool:
        return key in self._recent or (self._disk is not None and key in self._disk)


class _Cached(Expected):
    def __init__(self, problem: Problem, fingerprint: str, cache: Cache) -> None:
        self._fingerprint, self._cache = fingerprint, cache
        super().__init__(problem)

    @cached_property
    def floor(self) -> ExpectedTensors:
        def as_arrays() -> ExpectedTensors:  # which are far quicker to pickle
            return _converted(super(_Cached, self).floor, Tensor, Tensor.numpy)

        return _converted(self._cache.get(self._fingerprint, as_arrays, size_of), numpy.ndarray, torch.from_numpy)

    @property
    def has_floor(self) -> bool:
        return super().has_floor or self._fingerprint in self._cache

    def errors(self, results: Results, scale: float, *, screens: bool) -> dict[Key, Error]:
        limits = {key: largest for key, (_, largest) in results.items()}
        key = _digest((self._fingerprint, scale, limits, screens), (got for got, _ in results.values()))
        return self._cache.get(key, lambda: Expected.errors(self, results, scale, screens=screens))

    def fact(self, question: object, find_out: Callable[[], Value]) -> Value:
        return self._cache.get(_digest((self._fingerprint, question), ()), find_out)


def _converted(floor: ExpectedTensors, kind: type, convert: Callable[[Any], Any]) -> ExpectedTensors:
    return {
        key: replace(
            expected, **{name: convert(value) for name, value in vars(expected).items() if isinstance(value, kind)}
        )
        for key, expected in floor.items()
    }


def size_of(floor: ExpectedTensors) -> int:
    return sum(getattr(each, "nbytes", 0) for expected in floor.values() for each in vars(expected).values())


def fingerprint(problem: Problem, op_name: str) -> str:
    """A hash of everything that the truth and the floor depend on."""
    upstream = (
        problem.loss_scale,
        problem.repeated_upstream,
        problem.backward,
        problem.seed_offset,
        problem.per_element,
    )
    rounding = (problem.allowance.working, [may_be_rounded(problem, name) for name in problem.operands])
    op_name += problem.allowance.precision.products or ""
    if problem.op.shows_dtypes:  # and the autocast
        op_name += repr((problem.op.floor, problem.allowance.precision, problem.allowance.device))
    facts: tuple[object, ...] = (
        op_name,
        vars(problem.profile),
        problem.seed,
        problem.draws,
        upstream,
        rounding,
        list(problem.tensors),
    )
    facts += (problem.differentiable, list(problem.writable))
    return _digest(facts, problem.tensors.values())


def _digest(facts: object, tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256(repr(facts).encode())
    for tensor in tensors:
        digest.update(f"{tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.contiguous().view(-1).as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
    return digest.hexdigest()
