"""Finding the calls that make a module's error, by replaying it with some of them in fp32."""

import bisect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from conformance.auditing.casting import HALVES
from conformance.auditing.gauge import SUSPECT, Reading
from conformance.auditing.run import Call
from conformance.auditing.sites import Site, Trace
from conformance.auditing.step import Step
from conformance.checking.remedies import Symptoms, in_fp32, other_back_ends
from conformance.results.audit import CALLS_IN_FP32, LOSS, Culprit
from conformance.results.model import Workaround
from conformance.templating import templates_of

_MOST_CULPRITS = 4


@dataclass(frozen=True)
class Cure:
    culprits: Sequence[Culprit] = ()
    workaround: Workaround | None = None
    times_floor: float | None = None  # with the workaround


class _Trials:
    """Replays of one call with remedies, each from the very code that the user is given."""

    def __init__(self, name: str, before: Reading) -> None:
        self._name, self._before = name, before
        self._readings: dict[str, Reading | None] = {}

    def helps(self, remedy: Workaround) -> bool:
        now, before = self._read(remedy), self._before
        return now is not None and now.ratios[before.worst] <= before.times_floor / 2

    def cures(self, remedy: Workaround) -> bool:
        return self.helps(remedy) and self.times_floor(remedy) <= SUSPECT

    def times_floor(self, remedy: Workaround) -> float:
        now = self._read(remedy)
        return now.times_floor if now else math.inf

    def _read(self, remedy: Workaround) -> Reading | None:
        if remedy.code not in self._readings:
            self._readings[remedy.code] = self._before.gauge.read(self._before.manner.patched(self._name, remedy))
        return self._readings[remedy.code]


class CureFinder:
    def __init__(self, step: Step) -> None:
        self._step = step
        self._found: dict[tuple[Site, ...], list[Site]] = {}  # the layers of a model share their code

    def find(self, call: Call, reading: Reading, trace: Trace, *, of_state: bool = False) -> Cure:
        device, candidates = self._step.device.type, trace.widenable
        outputs = {dtype for path, dtype in call.dtypes.items() if path[0] == "out"}
        result = next((half for half in HALVES if outputs == {half} and call.key.name != LOSS), None)
        trials = _Trials(call.key.name, reading)

        def widened(sites: Sequence[Site]) -> Workaround:
            return calls_in_fp32(sites, device, trace.sites[sites[0]], result)

        sites = self._found.get(candidates, [])
        if candidates and not (sites and trials.cures(widened(sites))):
            sites = _needed(candidates, lambda some: trials.cures(widened(some)))
            sites = self._found[candidates] = sites or _needed(candidates, lambda some: trials.helps(widened(some)))
        named = _to_name(sites, trace, in_backward=reading.worst[0] == "gradient")
        if of_state and not any(site in trace.carried for site in named):  # as where the loop works in place
            named = [[site for site in trace.sites if site in trace.carried][-1], *named]
        culprits = [site.as_culprit() for site in named]
        remedies = [*other_back_ends(device), *([widened(sites)] if sites else []), self._whole(call)]
        remedy = next(filter(trials.cures, remedies), None)
        return Cure(culprits, remedy, trials.times_floor(remedy) if remedy else None)

    def _whole(self, call: Call) -> Workaround:
        is_loss, has_buffers = (
            call.key.name == LOSS,
            any(True for _ in self._step.module_named(call.key.name).buffers()),
        )
        return in_fp32(
            Symptoms(device=self._step.device.type, is_module=not is_loss, is_loss=is_loss, has_buffers=has_buffers)
        )


def calls_in_fp32(
    sites: Iterable[Site], device: str, half: torch.dtype = torch.float32, result: torch.dtype | None = None
) -> Workaround:
    """`half` is for calls that take no mixed dtypes, and `result` for what the module returns."""
    calls = sorted({(site.caller.rpartition(".")[2], site.line, site.function.__name__) for site in sites})
    template = templates_of("conformance.auditing").get_template("in_fp32.py.jinja")
    code = template.render(calls=calls, device=device, half=half, result=result)
    return Workaround(
        name=CALLS_IN_FP32, description=f"with {'these calls' if calls[1:] else 'that call'} in fp32", code=code
    )


def _needed(sites: Sequence[Site], suffice: Callable[[Sequence[Site]], bool]) -> list[Site]:
    """An fp32 result widens all that follows it, so the culprit is the last site from which on fp32 is enough."""
    needed: list[Site] = []
    if not suffice(sites):
        return []
    while sites and len(needed) < _MOST_CULPRITS:
        last = bisect.bisect_left(range(1, len(sites)), True, key=lambda start: not suffice([*needed, *sites[start:]]))
        needed, sites = [*needed, sites[last]], sites[last + 1 :]
        if suffice(needed):
            return needed
    return []


def _to_name(needed: list[Site], trace: Trace, *, in_backward: bool) -> list[Site]:
    """A backward can be cured only through the sites that feed it."""
    order = list(trace.sites)
    near = [trace.backwards.get(needed[0]), *order[order.index(needed[0]) + 1 :][:1]] if needed else order
    backwards = [site for site in near if site and site.is_backward and in_backward]
    if backwards or needed:
        return [*dict.fromkeys(backwards), *needed]
    return trace.reusing if in_backward and trace.reusing else order if len(order) == 1 else []
