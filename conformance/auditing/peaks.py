"""How near each module's values come to the largest number of their dtype."""

import torch
from torch import Tensor

from conformance.oracle.totals import largest
from conformance.results.audit import LittleRoom, Peak
from conformance.spec.formats import dtype_name

_LITTLE_ROOM = 0.5  # of the limit, from which a doubling overflows


class Peaks:
    def __init__(self) -> None:
        self._peaks: dict[tuple[str, str], Peak] = {}
        self._highest: dict[str, str] = {}  # in each phase, the first module to reach the highest peak

    def see(self, name: str, phase: str, tensor: Tensor, loss_scale: float = 1) -> None:
        value = largest(tensor) / loss_scale
        share = value / torch.finfo(tensor.dtype).max
        if (known := self.of(name, phase)) and share <= known.share:
            return
        highest = self.of(self._highest[phase], phase) if phase in self._highest else None
        self._peaks[name, phase] = Peak(value=value, dtype=dtype_name(tensor.dtype), share=share)
        if highest is None or share > highest.share:
            self._highest[phase] = name

    def of(self, name: str, phase: str) -> Peak | None:
        return self._peaks.get((name, phase))

    def little_room(self) -> list[LittleRoom]:
        highest = ((name, phase, self._peaks[name, phase]) for phase, name in self._highest.items())
        return [
            LittleRoom(module=name, phase=phase, peak=peak)
            for name, phase, peak in highest
            if peak.share > _LITTLE_ROOM
        ]
