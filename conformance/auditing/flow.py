"""The run in the recipe, compared with the fp32 run at every module's boundary as it goes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.auditing.baseline import Baseline
from conformance.auditing.cells import measures_of
from conformance.auditing.nested import Path, tensors_in
from conformance.auditing.peaks import Peaks
from conformance.auditing.run import Call, Run, Spot
from conformance.auditing.watch import Arguments, Key, Patch, floats_in
from conformance.oracle.totals import is_fill, relative, squares
from conformance.results.audit import LOSS, label
from conformance.torch_compat import under_vmap


@dataclass(frozen=True)
class Sighting:
    name: str
    phase: str
    tensor: str
    kind: str  # NaN or inf
    dtype: torch.dtype
    in_fp32_too: bool


class Flow(Run):
    def __init__(
        self, baseline: Baseline, originals: Mapping[str, Tensor], patches: Sequence[Patch], loss_scale: float
    ) -> None:
        super().__init__(baseline.step, patches, baseline.seed)
        self._baseline, self._originals, self.loss_scale = baseline, originals, loss_scale
        self.peaks = Peaks()
        self.output_errors: dict[Key, float] = {}  # in the order in which the calls ended
        self.gradient_errors: dict[Key, float] = {}  # of what flowed into each
        self.gradient_dtypes: dict[str, torch.dtype] = {}  # of the parameters
        self.first_not_finite: Sighting | None = None

    def passed(self, call: Call, side: str, value: Any) -> None:
        expected, found = tensors_in(self._baseline.values.get((call.key, side))), []
        for path, tensor in tensors_in(value).items():
            if side == "in":
                origin = call.parent.name if call.parent else "(input)"
                self.look(origin, "forward", f"what it passes to {label(call.key.name)}", tensor, expected.get(path))
            else:
                self.look(call.key.name, "forward", "its output", tensor, expected.get(path))
                found += (
                    [squares(tensor, expected[path])]
                    if path in expected and expected[path].shape == tensor.shape
                    else []
                )
        if found:
            self.output_errors[call.key] = relative(found)

    def computed(self, call: Call, spot: Spot, arguments: Arguments, result: Any) -> None:
        if under_vmap() or any(each.is_nested or each.is_sparse for each in floats_in((arguments, result))):
            return
        known = call.functions[spot.function, spot.dtypes]
        known |= {name: max(size, known.get(name, 0)) for name, size in measures_of(spot.function, arguments).items()}
        # Only fp16's range is short enough to be worth a pass over every step.
        if spot.dtypes and "empty" not in getattr(spot.function, "__name__", ""):
            for tensor in (each for each in floats_in(result) if each.dtype == torch.float16):
                self.peaks.see(spot.name, "forward", tensor)

    def flowed_back(self, call: Call, path: Path, gradient: Tensor) -> None:
        expected = self._baseline.upstream.get((call.key, path))
        if path[0] == "in":
            self.look(call.key.name, "backward", "its input's gradient", gradient, expected)
            return
        origin = call.parent.name if call.parent else LOSS
        self.look(origin, "backward", f"the gradient that it passes to {label(call.key.name)}", gradient, expected)
        if expected is not None and expected.shape == gradient.shape:
            error = relative([squares(gradient, expected, self.loss_scale)])
            self.gradient_errors[call.key] = max(error, self.gradient_errors.get(call.key, 0))

    def look_at_gradients(self) -> None:
        self.gradient_dtypes = {name: gradient.dtype for name, gradient in self.gradients.items()}
        for name, gradient in reversed(self.gradients.items()):
            owner, _, attribute = name.rpartition(".")
            self.look(owner, "backward", f"{attribute}.grad", gradient, self._baseline.gradients.get(name))

    def look(self, name: str, phase: str, what: str, tensor: Tensor, expected: Tensor | None) -> None:
        self.peaks.see(name, phase, tensor, self.loss_scale if phase == "backward" else 1)
        if self.first_not_finite is None and (seen := self._sighting(name, phase, what, tensor, expected)):
            self.first_not_finite = (self._among_weights(name) if phase == "forward" else None) or seen

    def _among_weights(self, name: str) -> Sighting | None:
        stored = self.step.stored()
        touched = [each for call in self.calls.values() if call.key.name == name for each in call.stored]
        sightings = (
            self._sighting(name, "forward", f"the stored {each}", stored[each], self._originals.get(each))
            for each in touched
            if each in stored
        )
        return next(filter(None, sightings), None)

    def _sighting(self, name: str, phase: str, what: str, tensor: Tensor, expected: Tensor | None) -> Sighting | None:
        if math.isfinite(tensor.detach().sum()):
            return None
        tensor, in_fp32_too = tensor.detach().to_dense(), False
        wrong = tensor.isnan() | tensor.isposinf()  # -inf is how masks are written
        if expected is not None and expected.shape == tensor.shape:
            wrong |= tensor.isneginf() & ~is_fill(expected := expected.detach().to_dense())
            in_fp32_too = not bool(expected[wrong].isfinite().all())
            if in_fp32_too and self._baseline.is_finite:  # the model means it
                wrong, in_fp32_too = wrong & expected.isfinite(), False
        kind = "inf" if tensor[wrong].isinf().any() else "NaN"
        return Sighting(name, phase, what, kind, tensor.dtype, in_fp32_too) if wrong.any() else None
