"""A run that keeps all that entered and left each module, for the replays. It is usually the fp32 run."""

import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from conformance.auditing.nested import Path, rebuild, tensors_in
from conformance.auditing.run import Call, Run
from conformance.auditing.step import Step
from conformance.auditing.watch import Key, Patch
from conformance.oracle.totals import largest
from conformance.torch_compat import times_written

_LARGEST_LOSS_SCALE = 2.0**16  # where GradScaler starts
_ROOM = 2.0**14  # for the largest scaled gradient


class Baseline(Run):
    def __init__(self, step: Step, patches: Sequence[Patch], seed: int) -> None:
        super().__init__(step, patches, seed)
        self.values: dict[tuple[Key, str], Any] = {}  # each call's arguments ("in") and result ("out")
        self.differentiable: set[tuple[Key, Path]] = set()
        self.upstream: dict[tuple[Key, Path], Tensor] = {}
        # A tensor crosses many boundaries unchanged, and is copied once.
        self._copies: dict[int, tuple[weakref.ref[Tensor], int, Tensor]] = {}

    def passed(self, call: Call, side: str, value: Any) -> None:
        def keep(path: Path, tensor: Tensor) -> Tensor:
            if tensor.requires_grad:
                self.differentiable.add((call.key, (side, *path)))
            return self._copy_of(tensor)

        self.values[call.key, side] = rebuild(value, keep, lambda _, tensor: self._copy_of(tensor))

    def cloned(self, original: Tensor, clone: Tensor) -> None:
        self._copies[id(clone)] = (weakref.ref(clone), times_written(clone), self._copy_of(original))

    def flowed_back(self, call: Call, path: Path, gradient: Tensor) -> None:
        self.upstream[call.key, path] = self._copy_of(gradient)

    @cached_property
    def is_finite(self) -> bool:
        results = [self.loss, *self.gradients.values()]
        return all(each is not None and each.to_dense().sum().isfinite() for each in results)

    def value_at(self, key: Key, path: Path) -> Tensor:
        return tensors_in(self.values[key, str(path[0])])[path[1:]]

    def loss_scale(self, weights: torch.dtype | None) -> float:
        """The power of two that GradScaler would settle near."""
        gradients = {id(each): each for each in (*self.upstream.values(), *self.gradients.values()) if each.dim()}
        most, scale = max(map(largest, gradients.values()), default=0.0), _LARGEST_LOSS_SCALE
        scale = _ROOM if weights == torch.float16 else scale  # the loss itself is then in fp16
        while scale * most > _ROOM:
            scale /= 2
        return scale

    def forget_activations(self) -> None:
        self.values, self.upstream, self._copies = {}, {}, {}

    def _copy_of(self, tensor: Tensor) -> Tensor:
        known = self._copies.get(id(tensor))
        if known is None or known[0]() is not tensor or known[1] != times_written(tensor):
            known = self._copies[id(tensor)] = (weakref.ref(tensor), times_written(tensor), tensor.detach().clone())
        return known[2]
