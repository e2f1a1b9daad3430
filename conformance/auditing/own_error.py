"""A call's own error, against the floor of what rounding its operands and results must cost."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from conformance.auditing.baseline import Baseline
from conformance.auditing.casting import HALVES
from conformance.auditing.culprits import Cure, CureFinder, calls_in_fp32
from conformance.auditing.flow import Flow
from conformance.auditing.gauge import MOST_DRAWS, SUSPECT, Gauge, Reading
from conformance.auditing.replay import DivergedError, Evidence, Manner, Name, Replay, Results
from conformance.auditing.sites import MANY_STEPS, Trace
from conformance.auditing.ties import Ties
from conformance.auditing.watch import Key
from conformance.auditing.workarounds import Patched
from conformance.oracle.rounding import shake
from conformance.oracle.totals import largest, relative, rounding_as_jitter, squares
from conformance.results.audit import LIMIT, LOSS, STATE_LIMIT, HalfState, Verdict
from conformance.spec.formats import FP32, NumberFormat, dtype_name

_DRAWS_FOR_STATE = 4  # a long loop is dear to replay


@dataclass(frozen=True)
class OwnError:
    verdict: Verdict
    times_floor: float = 0.0
    relative: float = 0.0
    tensor: str | None = None
    in_backward: bool = False
    rounded: str | None = None  # the parameter or buffer whose rounding alone costs that
    reason: str | None = None
    half_state: HalfState | None = None
    cure: Cure = field(default_factory=Cure)
    # For the search: how much it is expected to move the loss, and its gradients' relative error; both squared.
    forward_harm: float = 0.0
    backward_harm: float = 0.0


class Judge:
    def __init__(
        self,
        evidence: Evidence,
        fp32: Patched[Baseline],
        mixed: Patched[Flow],
        formats: Sequence[NumberFormat],
        originals: Mapping[str, Tensor],
    ) -> None:
        """`originals` has the parameters and buffers that the recipe rounds, as they were before."""
        self._evidence, self._baseline, self._flow = evidence, evidence.values, evidence.in_recipe
        self._formats, self._fp32, self._mixed, self._originals = formats, fp32, mixed, originals
        self._wide = torch.float64 if FP32 in formats else torch.float32
        self._generator = torch.Generator().manual_seed(0)
        self._in_recipe = Manner(mixed.patches, self._flow, lambda tensor: tensor)
        self._exact = self._widely(lambda tensor: tensor.to(self._wide))
        self._shaken = self._widely(self._shake)
        self._cures = CureFinder(self._baseline.step)

    def own_error(self, key: Key) -> OwnError:
        calls = [run.calls.get(key) for run in (self._baseline, self._flow)]
        if not all(call and call.finished for call in calls):
            return OwnError("not_judged", reason="it did not finish in both runs")
        if any(key.name in patch.modules and patch.remedy.name == "half" for patch in self._fp32.patches):
            return OwnError("not_judged", reason="it does not run in fp32, so it has no reference")
        try:
            replay = Replay(self._evidence, key, self._in_recipe)
            got, expected = replay.run(), self._run(key, self._exact)
        except DivergedError as error:
            return OwnError("not_judged", reason=f"replayed alone, {error}")
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            return OwnError("not_judged", reason=f"replayed alone, it raised {type(error).__name__}: {error}"[:300])
        if not self._fp32.run.is_finite and any(each.to_dense().isnan().any() for each in expected.values()):
            return OwnError("not_judged", reason="it has NaN in fp32 too")
        return self._judge(key, got, expected, replay.given_too_much) if expected else OwnError("sound")

    def _judge(self, key: Key, got: Results, expected: Results, given_too_much: bool) -> OwnError:
        reading = self._gauge(key, expected, self._shaken).before_draws(got, self._in_recipe)
        if lost := [name for name, (error, _) in reading.sums.items() if math.isinf(error)]:
            return self._not_finite(key, lost[0], reading, given_too_much)
        error = self._with_half_state(key, reading) or self._with_culprits(key, reading)
        if not error.times_floor and self._flow.calls[key].children:
            return OwnError("sound")  # it only hands tensors on
        if error.verdict == "sound" and reading.at_most > SUSPECT:
            costs = filter(None, (self._cost_of_rounding(key, name, expected) for name in self._rounded_in(key)))
            error = max([error, *costs], key=lambda each: each.times_floor)
        # A result with no gradient, such as a rotary table, spoils the gradients that it later multiplies.
        unweighed = [name for name in expected if name[0] == "gradient" or name[1] not in self._baseline.upstream]
        return replace(
            error,
            forward_harm=sum(self._harm(name, tensor) for name, tensor in got.items() if name[0] == "output"),
            backward_harm=min(1.0, relative(reading.sums[name] for name in unweighed)) ** 2,
        )

    def _not_finite(self, key: Key, name: Name, reading: Reading, given_too_much: bool) -> OwnError:
        if given_too_much:
            return OwnError("not_judged", reason="what it is given does not fit in fp16")
        limit = min(each.largest for each in self._formats)
        rounded = next((each for each in self._rounded_in(key) if largest(self._originals[each]) > limit), None)
        too_large = rounded or largest(reading.gauge.expected[name]) > limit
        if too_large and not self._mixed.run.first_not_finite:
            return OwnError("not_judged", reason="it overflows on fp32's values, though not in the real run")
        error = OwnError("overflows" if too_large else "inaccurate", math.inf, math.inf, _describe(key, name))
        error = error if rounded else replace(error, cure=self._cure(key, reading))
        return replace(
            error, in_backward=name[0] == "gradient", rounded=rounded, forward_harm=math.inf, backward_harm=math.inf
        )

    def _with_culprits(self, key: Key, reading: Reading) -> OwnError:
        reading = self._past_ties(key, reading.gauge.with_draws(reading))
        cure = self._cure(key, reading) if reading.times_floor > SUSPECT else Cure()
        return replace(_error(key, reading), cure=cure)

    def _with_half_state(self, key: Key, reading: Reading) -> OwnError | None:
        """If rounding what a loop carries, and nothing else, costs too much."""
        if not ((trace := self._loop_in(key, reading)) and (gauge := self._gauge_for_state(key, trace))):
            return None
        rounding = replace(
            gauge.draw, patches=self._exact.patches, operand=self._exact.operand, around=trace.round_carried
        )
        if not ((alone := gauge.read(rounding, STATE_LIMIT)) and STATE_LIMIT < alone.times_floor < math.inf):
            return None
        real = gauge.read(replace(self._in_recipe, with_children=trace.with_children))
        if not (real and real.times_floor > STATE_LIMIT):
            return None
        site, steps = max(trace.carried.items(), key=lambda pair: pair[1])
        state = HalfState(dtype=dtype_name(trace.sites[site]), steps=steps, times_floor=round(alone.times_floor, 2))
        cure = self._cures.find(self._flow.calls[key], real, trace, of_state=True)
        return replace(_error(key, real), verdict="inaccurate", half_state=state, cure=cure)

    def _loop_in(self, key: Key, reading: Reading) -> Trace | None:
        """One that carries a half value, in the call's own code or through a child."""
        call = self._flow.calls[key]
        may_harm = call.function_calls >= MANY_STEPS and (reading.at_most > STATE_LIMIT or self._has_half_in_fp32(key))
        if may_harm and (trace := self._trace(key)) and trace.carried:
            return trace
        repeats = max(Counter(child.name for child in call.children).values(), default=0)
        if repeats >= MANY_STEPS and (trace := self._trace(key, with_children=True)) and trace.carried:
            return trace
        return None

    def _gauge_for_state(self, key: Key, trace: Trace) -> Gauge | None:
        """With the weights as the recipe has them. A decay near 1 would raise the floor above any state's error."""
        weights = {name: functools.partial(self._widen, each) for name, each in self._baseline.step.stored().items()}
        exact = replace(self._exact, weights=weights, with_children=trace.with_children)
        # Code that names a half dtype has the fault in fp32 too.
        if trace.with_children or self._has_half_in_fp32(key):
            exact = exact.patched(key.name, calls_in_fp32(trace.widenable, self._baseline.step.device.type))
        expected = self._attempt(key, exact)
        return self._gauge(key, expected, replace(exact, operand=self._shake), _DRAWS_FOR_STATE) if expected else None

    def _past_ties(self, key: Key, reading: Reading) -> Reading:
        """A flipped near tie is no fault, and must not hide one by raising the floor."""
        if reading.at_most <= SUSPECT:
            return reading
        ties, gauge = Ties(), reading.gauge
        if not (self._attempt(key, replace(self._exact, choices=ties.noting)) and ties.deciders):
            return reading
        steady = self._gauge(key, gauge.expected, replace(gauge.draw, choices=ties.drawing))
        steady.draw_up_to(ties.DRAWS)
        if reading.times_floor > SUSPECT:
            eps = self._formats[0].eps if reading.manner.like is self._flow else 0
            near = steady.read(replace(reading.manner, choices=functools.partial(ties.forgiving, eps)))
            reading = min(reading, near or reading, key=_times_floor)
        if reading.manner.like is self._flow and reading.times_floor <= LIMIT:
            forced = steady.read(replace(reading.manner, choices=ties.forcing))
            if forced and ties.all_were_forced:
                return max(reading, forced, key=_times_floor)
        return reading

    def _cost_of_rounding(self, key: Key, name: str, expected: Results) -> OwnError | None:
        """Of one parameter or buffer, against the floor of all the other operands."""
        alone = replace(self._exact, weights={each: it for each, it in self._exact.weights.items() if each != name})
        others = replace(self._shaken, weights={**self._shaken.weights, name: self._exact.weights[name]})
        if not (reading := self._gauge(key, expected, others).read(alone)):
            return None
        reading = self._past_ties(key, reading) if reading.times_floor > SUSPECT else reading
        return replace(_error(key, reading), rounded=name)

    def _gauge(self, key: Key, expected: Results, draw: Manner, most_draws: int = MOST_DRAWS) -> Gauge:
        return Gauge(functools.partial(self._attempt, key), expected, draw, self._formats, most_draws)

    def _cure(self, key: Key, reading: Reading) -> Cure:
        trace = self._trace(key)
        return self._cures.find(self._flow.calls[key], reading, trace) if trace else Cure()

    def _trace(self, key: Key, *, with_children: bool = False) -> Trace | None:
        trace = Trace(with_children=with_children)
        manner = replace(self._in_recipe, around=trace.note, with_children=with_children)
        return trace if self._attempt(key, manner) else None

    def _has_half_in_fp32(self, key: Key) -> bool:
        call = self._fp32.run.calls.get(key)
        return call is not None and any(dtype in HALVES for _, dtypes in call.functions for dtype in dtypes)

    def _rounded_in(self, key: Key) -> list[str]:
        return [name for name in self._flow.calls[key].stored if name in self._originals]

    def _widely(self, operand: Callable[[Tensor], Tensor]) -> Manner:
        def unrounded(original: Tensor) -> Tensor:
            return operand(original.detach().clone())

        weights = {name: functools.partial(unrounded, each) for name, each in self._originals.items()}
        return Manner(self._fp32.patches, self._fp32.run, operand, weights)

    def _widen(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self._wide, copy=True)

    def _shake(self, tensor: Tensor) -> Tensor:
        """In fp32, with each element off by a rounding."""
        return shake(tensor.float(), rounding_as_jitter(self._formats[0]), self._generator)

    def _run(self, key: Key, manner: Manner) -> Results:
        return Replay(self._evidence, key, manner).run()

    def _attempt(self, key: Key, manner: Manner) -> Results | None:
        with contextlib.suppress(Exception):  # other values may change the module's course
            return self._run(key, manner)
        return None

    def _harm(self, name: Name, got: Tensor) -> float:
        """Against the fp32 run itself, so that rounding the operands counts too."""
        assert isinstance(name[1], tuple)
        expected, gradient = self._baseline.value_at(*name[1]), self._baseline.upstream.get(name[1])
        if gradient is None:
            return 0.0 if self._baseline.upstream else min(1.0, relative([squares(got, expected)])) ** 2
        scale = self._mixed.run.loss_scale / self._evidence.loss_scale
        harm = (got.float() - expected).mul_(gradient).nan_to_num_(0, 0, 0)
        return squares(harm, torch.zeros_like(harm))[0] / scale**2


def _error(key: Key, reading: Reading) -> OwnError:
    worst, ratio = reading.worst, reading.times_floor
    verdict: Verdict = "inaccurate" if ratio > LIMIT else "sound"
    return OwnError(verdict, ratio, relative([reading.sums[worst]]), _describe(key, worst), worst[0] == "gradient")


def _times_floor(reading: Reading) -> float:
    return reading.times_floor


def _describe(key: Key, name: Name) -> str:
    kind, place = name
    if isinstance(place, str):
        return f"{place}.grad"
    assert isinstance(place, tuple)
    whose, (side, *path) = place
    path = path[1:] if side == "in" else path  # past "args" or "kwargs"
    index = "".join(f"[{part!r}]" for part in path)
    if whose == key:
        noun = f"input{index}" if side == "in" else "loss" if key.name == LOSS else f"output{index}"
    else:
        noun = f"{whose.name.removeprefix(f'{key.name}.')}'s {'input' if side == 'in' else 'output'}{index}"
    return noun if kind == "output" else f"{noun}.grad"
