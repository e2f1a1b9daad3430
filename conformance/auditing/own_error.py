"""A call's own error, against the floor of what rounding its operands and results must cost."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from conformance.auditing.baseline import Baseline
from conformance.auditing.flow import Flow
from conformance.auditing.replay import DivergedError, Evidence, Manner, Name, Replay
from conformance.auditing.ties import Following, Noting, truth_if_near
from conformance.auditing.watch import Key, Patch
from conformance.auditing.workarounds import Patched
from conformance.checking.remedies import other_back_ends
from conformance.oracle.kinks import Decider
from conformance.oracle.rounding import shake
from conformance.oracle.totals import largest, one_rounding, relative, rounding_as_jitter, squares
from conformance.results.audit import LIMIT, LOSS, Verdict
from conformance.results.model import Workaround
from conformance.spec.formats import FP32, NumberFormat

# Draws are dear, so each further batch is only for a call that is still this many times its floor.
_DRAWS_ABOVE = ((2.0, 1), (LIMIT / 2, 3), (LIMIT, 12))
_SUSPECT = LIMIT / 2
_DRAWS_FOR_TIES = 4
Results = dict[Name, Tensor]


@dataclass(frozen=True)
class OwnError:
    verdict: Verdict
    times_floor: float = 0.0
    relative: float = 0.0
    tensor: str | None = None
    in_backward: bool = False
    rounded: str | None = None  # the parameter or buffer whose rounding alone costs that
    reason: str | None = None
    workaround: Workaround | None = None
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

    def own_error(self, key: Key) -> OwnError:
        calls = [run.calls.get(key) for run in (self._baseline, self._flow)]
        if not all(call and call.finished for call in calls):
            return OwnError("not_judged", reason="it did not finish in both runs")
        if any(key.name in patch.modules and patch.remedy.name == "half" for patch in self._fp32.patches):
            return OwnError("not_judged", reason="it does not run in fp32, so it has no reference")
        try:
            replay = Replay(self._evidence, key, self._in_recipe)
            got, due = replay.run(), self._run(key, self._exact)
        except DivergedError as error:
            return OwnError("not_judged", reason=f"replayed alone, {error}")
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            return OwnError("not_judged", reason=f"replayed alone, it raised {type(error).__name__}: {error}"[:300])
        if not self._fp32.run.is_finite and any(each.to_dense().isnan().any() for each in due.values()):
            return OwnError("not_judged", reason="it has NaN in fp32 too")
        return self._judge(key, got, due, replay.given_too_much) if due else OwnError("sound")

    def _judge(self, key: Key, got: Results, due: Results, given_too_much: bool) -> OwnError:
        sums = _sums(got, due)
        if lost := [name for name, (error, _) in sums.items() if math.isinf(error)]:
            return self._not_finite(key, lost[0], due, given_too_much)
        error = self._measured(key, sums, due, self._shaken)
        if not error.times_floor and self._flow.calls[key].children:
            return OwnError("sound")  # it only hands tensors on
        if error.times_floor > _SUSPECT:
            error = min(error, self._past_ties(key, due, self._in_recipe, self._shaken) or error, key=_times_floor)
        if error.times_floor > LIMIT:
            error = replace(error, workaround=self._other_back_end(key, due))
        elif self._measured(key, sums, due, None).times_floor > _SUSPECT:
            costs = (self._cost_of_rounding(key, name, due) for name in self._rounded_in(key))
            error = max([error, *filter(None, costs)], key=_times_floor)
        # A result with no gradient, such as a rotary table, spoils the gradients that it later multiplies.
        unweighed = [name for name in due if name[0] == "gradient" or name[1] not in self._baseline.upstream]
        return replace(
            error,
            forward_harm=sum(self._harm(name, tensor) for name, tensor in got.items() if name[0] == "output"),
            backward_harm=min(1.0, relative(sums[name] for name in unweighed)) ** 2,
        )

    def _not_finite(self, key: Key, name: Name, due: Results, given_too_much: bool) -> OwnError:
        if given_too_much:
            return OwnError("not_judged", reason="what it is given does not fit in fp16")
        limit = min(each.largest for each in self._formats)
        rounded = next((each for each in self._rounded_in(key) if largest(self._originals[each]) > limit), None)
        too_large = rounded or largest(due[name]) > limit
        if too_large and not self._mixed.run.first_not_finite:
            return OwnError("not_judged", reason="it overflows on fp32's values, though not in the real run")
        error = OwnError("overflows" if too_large else "inaccurate", math.inf, math.inf, _describe(key, name))
        return replace(
            error, in_backward=name[0] == "gradient", rounded=rounded, forward_harm=math.inf, backward_harm=math.inf
        )

    def _measured(self, key: Key, sums: dict[Name, tuple[float, float]], due: Results, draw: Manner | None) -> OwnError:
        stored = {
            name: sum(one_rounding(due[name], norm, each) for each in self._formats) for name, (_, norm) in sums.items()
        }
        missed, draws = dict.fromkeys(sums, 0.0), 0

        def ratios() -> dict[Name, float]:
            # Until a draw says more, rounding the operands is taken to cost as much as rounding the result.
            floors = {name: each + max(each, missed[name] / max(draws, 1)) for name, each in stored.items()}
            return {name: min(1e30, math.sqrt(error / (floors[name] or 1e-300))) for name, (error, _) in sums.items()}

        for bar, count in _DRAWS_ABOVE:
            for _ in range(count if max(ratios().values()) > bar else 0):
                if draw and (drawn := self._attempt(key, draw)):
                    misses = {name: miss for name, (miss, _) in _sums(drawn, due).items()}
                    missed = {name: missed[name] + (miss if miss < math.inf else 0) for name, miss in misses.items()}
                    draws += 1
        worst, ratio = max(ratios().items(), key=lambda pair: pair[1])
        verdict: Verdict = "inaccurate" if ratio > LIMIT else "sound"
        return OwnError(verdict, ratio, relative([sums[worst]]), _describe(key, worst), worst[0] == "gradient")

    def _past_ties(self, key: Key, due: Results, manner: Manner, draw: Manner) -> OwnError | None:
        """The error that is left when every near tie goes as in the exact replay."""
        noting = Noting()
        if not (self._attempt(key, replace(self._exact, choices=lambda: noting)) and noting.deciders):
            return None
        draw = replace(draw, choices=lambda: Following(noting.deciders, Decider.drawn_as))
        for _ in range(_DRAWS_FOR_TIES):
            self._attempt(key, draw)
        lean = functools.partial(truth_if_near, self._formats[0].eps if manner.like is self._flow else 0)
        got = self._attempt(key, replace(manner, choices=lambda: Following(noting.deciders, lean)))
        return self._measured(key, _sums(got, due), due, draw) if got else None

    def _cost_of_rounding(self, key: Key, name: str, due: Results) -> OwnError | None:
        """Of one parameter or buffer, against the floor of all the other operands."""
        alone = replace(self._exact, weights={each: it for each, it in self._exact.weights.items() if each != name})
        others = replace(self._shaken, weights={**self._shaken.weights, name: self._exact.weights[name]})
        if not (got := self._attempt(key, alone)):
            return None
        error = self._measured(key, _sums(got, due), due, others)
        if error.times_floor > _SUSPECT:
            error = min(error, self._past_ties(key, due, alone, others) or error, key=_times_floor)
        return replace(error, rounded=name)

    def _other_back_end(self, key: Key, due: Results) -> Workaround | None:
        for remedy in other_back_ends(self._baseline.step.device.type):
            patches = [*self._mixed.patches, Patch(frozenset([key.name]), None, remedy)]
            got = self._attempt(key, replace(self._in_recipe, patches=patches))
            if got and self._measured(key, _sums(got, due), due, self._shaken).times_floor <= _SUSPECT:
                return remedy
        return None

    def _rounded_in(self, key: Key) -> list[str]:
        return [name for name in self._flow.calls[key].stored if name in self._originals]

    def _widely(self, operand: Callable[[Tensor], Tensor]) -> Manner:
        def unrounded(original: Tensor) -> Tensor:
            return operand(original.detach().clone())

        weights = {name: functools.partial(unrounded, each) for name, each in self._originals.items()}
        return Manner(self._fp32.patches, self._fp32.run, operand, weights)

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
        due, gradient = self._baseline.value_at(*name[1]), self._baseline.upstream.get(name[1])
        if gradient is None:
            return 0.0 if self._baseline.upstream else min(1.0, relative([squares(got, due)])) ** 2
        scale = self._mixed.run.loss_scale / self._evidence.loss_scale
        harm = (got.float() - due).mul_(gradient).nan_to_num_(0, 0, 0)
        return squares(harm, torch.zeros_like(harm))[0] / scale**2


def _sums(got: Results, due: Results) -> dict[Name, tuple[float, float]]:
    # None is autograd's way to say zero.
    return {name: squares(got[name] if name in got else torch.zeros_like(each), each) for name, each in due.items()}


def _times_floor(error: OwnError) -> float:
    return error.times_floor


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
