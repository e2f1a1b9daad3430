"""The run in the recipe, compared with the fp32 run at every module's boundary as it goes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.auditing.baseline import Baseline
from conformance.auditing.nested import Path, tensors_in
from conformance.auditing.run import Call, Run
from conformance.auditing.watch import Key, Patch
from conformance.oracle.totals import relative, squares
from conformance.results.audit import LOSS, label


@dataclass(frozen=True)
class Sighting:
    name: str
    phase: str
    tensor: str
    kind: str  # NaN or inf
    dtype: torch.dtype
    in_fp32_too: bool


class Flow(Run):
    def __init__(self, baseline: Baseline, patches: Sequence[Patch], loss_scale: float) -> None:
        super().__init__(baseline.step, patches, baseline.seed)
        self._baseline, self.loss_scale = baseline, loss_scale
        self.output_errors: dict[Key, float] = {}  # in the order in which the calls ended
        self.gradient_errors: dict[Key, float] = {}  # of what flowed into each
        self.gradient_dtypes: dict[str, torch.dtype] = {}  # of the parameters
        self.first_not_finite: Sighting | None = None

    def passed(self, call: Call, side: str, value: Any) -> None:
        due, found = tensors_in(self._baseline.values.get((call.key, side))), []
        for path, tensor in tensors_in(value).items():
            if side == "in":
                origin = call.parent.name if call.parent else "(input)"
                self.look(origin, "forward", f"what it passes to {label(call.key.name)}", tensor, due.get(path))
            else:
                self.look(call.key.name, "forward", "its output", tensor, due.get(path))
                found += [squares(tensor, due[path])] if path in due and due[path].shape == tensor.shape else []
        if found:
            self.output_errors[call.key] = relative(found)

    def flowed_back(self, call: Call, path: Path, gradient: Tensor) -> None:
        due = self._baseline.upstream.get((call.key, path))
        if path[0] == "in":
            self.look(call.key.name, "backward", "its input's gradient", gradient, due)
            return
        origin = call.parent.name if call.parent else LOSS
        self.look(origin, "backward", f"the gradient that it passes to {label(call.key.name)}", gradient, due)
        if due is not None and due.shape == gradient.shape:
            error = relative([squares(gradient, due, self.loss_scale)])
            self.gradient_errors[call.key] = max(error, self.gradient_errors.get(call.key, 0))

    def look_at_gradients(self) -> None:
        self.gradient_dtypes = {name: gradient.dtype for name, gradient in self.gradients.items()}
        for name, gradient in reversed(self.gradients.items()):
            owner, _, attribute = name.rpartition(".")
            self.look(owner, "backward", f"{attribute}.grad", gradient, self._baseline.gradients.get(name))

    def look(self, name: str, phase: str, what: str, tensor: Tensor, due: Tensor | None) -> None:
        if self.first_not_finite or math.isfinite(tensor.detach().sum()):
            return
        tensor = tensor.detach().to_dense()
        wrong = tensor.isnan() | tensor.isposinf()  # -inf is how masks are written
        if due is not None and due.shape == tensor.shape:
            wrong |= tensor.isneginf() & ((due := due.to_dense()) > -1e8)
            in_fp32_too = not bool(due[wrong].isfinite().all())
            if in_fp32_too and self._baseline.is_finite:  # the model means it
                wrong, in_fp32_too = wrong & due.isfinite(), False
        else:
            in_fp32_too = False
        if wrong.any():
            kind = "inf" if tensor[wrong].isinf().any() else "NaN"
            self.first_not_finite = Sighting(name, phase, what, kind, tensor.dtype, in_fp32_too)
