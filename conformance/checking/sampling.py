"""Judging a kernel that draws other random numbers than its reference, by the distribution of its results."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from conformance.checking.link import Aside
from conformance.checking.observation import Caller, Observation
from conformance.checking.search.calls import Called
from conformance.checking.trial import ProfileTrial, Records, RunFailedError
from conformance.checking.variant import Forward, Tensors, Variant
from conformance.oracle import distribution
from conformance.oracle.distribution import Samples
from conformance.oracle.problem import Problem
from conformance.oracle.reference import Key
from conformance.oracle.rounding import takes_any_dtype
from conformance.oracle.runs import CannotJudgeError, widened_truth
from conformance.results.failure import Failure
from conformance.spec import policy
from conformance.spec.formats import FP32

NOTE = (
    "its random numbers are not the reference's, so it is judged by its distribution, and the checks that compare"
    " single calls do not run"
)
COST = 16  # times that of another input
_STAGES = (64, 192, 1024, 4096)  # calls. The example gets the first three, and a suspect input the next one.
_SUSPECT = 3.5  # standard errors
_MOST_CLASSES = 1024
_ALL_CALLS = 2**25  # elements
_LARGEST_NAMED, _LARGEST_SEARCHED = 2**18, 2**15
_OTHER_SEEDS = 3
_NUDGE = 2.0**-14  # well past what fp32 loses in a long sum of probabilities


def has_own_draws(trial: ProfileTrial) -> bool:
    """Unless other seeds change the kernel's results as they do the reference's. Every rank must call it."""
    problem = trial.problem
    if not (problem.op.random and trial.first.complete):
        return False
    is_wrong = any(key[0] == "output" and error.budget_used > 1 for key, error in trial.first_errors.items())
    if not any(trial.gather(is_wrong or trial.profile.rerun)):
        return False
    truths, results = [], []
    for other in (replace(problem, seed_offset=problem.seed_offset + each) for each in range(1 + _OTHER_SEEDS)):
        seen = trial.caller.observe(other, trial.outlines, Variant())
        truth = widened_truth(replace(other, backward=False))[2].values
        if seen.complete and all(truth["output", name].shape == each.shape for name, each in seen.outputs.items()):
            results.append(torch.cat([each.double().flatten() for each in seen.outputs.values()]))
            truths.append(torch.cat([truth["output", name].double().flatten() for name in seen.outputs]))
    expected, got = (
        torch.stack(each or [torch.zeros(1)]).diff(dim=0).nan_to_num(0, 0, 0).flatten() for each in (truths, results)
    )
    is_same = (
        expected.dot(got) > policy.SAME_DRAW * expected.norm() * got.norm()
        if expected.any()
        else not (is_wrong or got.any())
    )
    return any(trial.gather(not is_same))


def judge(kind: str, trial: ProfileTrial) -> Records | None:
    if trial.sampled is None:
        trial.sampled = _Sampler(trial).failures() if trial.first.complete else trial.first.misshapen
    return [each for each in trial.sampled if (each.phase == "backward") == (kind == "gradient")]


class _EachClass(TorchFunctionMode):
    """`multinomial` gives each row's class of that number, among those that it can give."""

    def __init__(self, number: int) -> None:
        self._number, self.choices = number, list[float]()  # the most that a row had, for each call

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        drawn = function(*args, **(kwargs or {}))
        if function not in (torch.multinomial, Tensor.multinomial) or not args or drawn.shape[-1] != 1:
            return drawn
        counts = (args[0] > 0).cumsum(-1)
        self.choices.append(int(counts.max()))
        return torch.searchsorted(counts, self._number % counts[..., -1:] + 1)


@dataclass
class Enumerated(Variant):
    number: int

    def prepare(self, model: nn.Module, inputs: Tensors, leaves: Tensors) -> Forward:
        def forward(tensors: Tensors) -> Mapping[str, Any]:
            with _EachClass(self.number) as self.mode:
                return dict(model(tensors))

        return forward


class _Sampler:
    def __init__(self, trial: ProfileTrial) -> None:
        self._trial, self._problem = trial, trial.problem
        self._variant = Called.of(trial.profile) if trial.profile.is_searched else Variant()
        self._kernel = replace(trial.caller, link=Aside(trial.caller.link))
        self._reference = replace(self._kernel, kernel=trial.problem.op.plain, remedy=None)
        self._keys = [
            *(("output", name) for name, each in trial.outlines.items() if each.shape.numel()),
            *(("gradient", name) for name in trial.true_gradients if self._variant.expects_gradient(name)),
        ]
        self._roundoff = max(each.eps for each in self._problem.allowance.working) / 2
        rounding = policy.PART_LIMIT * max(self._roundoff, policy.FP32_JITTER**2 * FP32.eps / 2)
        is_float = {key: key[0] == "gradient" or takes_any_dtype(trial.first.outputs[key[1]]) for key in self._keys}
        self._rounding = {key: rounding * is_float[key] for key in self._keys}

    def failures(self) -> list[Failure]:
        profile, elements = self._trial.profile, self._problem.elements
        if profile.is_derived and elements > (_LARGEST_SEARCHED if profile.is_searched else _LARGEST_NAMED):
            raise CannotJudgeError("it is too large to be called hundreds of times")
        stages = [each for each in _STAGES if each <= max(_STAGES[1], _ALL_CALLS / max(elements, 1))]
        allowed = 0.0
        for count in stages if profile.is_derived else stages[1:]:
            excess, own, true = self._excesses(calls := range(count))
            if impossible := count > _STAGES[0] and self._impossible(own, true):
                return [impossible]
            if _beyond(excess, 0):
                sound = (distribution.excesses(self._samples(it, calls), true, self._rounding) for it in self._nudged)
                found = _beyond(excess, allowed := policy.WHOLE_LIMIT * sum(map(distribution.largest_shift, sound)))
                if found:
                    told = {key: f"{it.what}, by {it.sigmas:.0f} standard errors" for key, it in found.items()}
                    return [self._failure(key, f"{words} in {count:,} calls") for key, words in told.items()]
            is_suspect = any(each.sigmas >= _SUSPECT for each in distribution.differences(excess, allowed))
            if not is_suspect and (profile.is_derived or count >= _STAGES[2]):
                break
        return []

    def _excesses(self, calls: range) -> tuple[distribution.Scores, Samples, Samples]:
        own = self._collected([self._call(self._kernel, self._problem, _STAGES[-1] + n, self._variant) for n in calls])
        true = self._samples(self._as_written, calls)
        return distribution.excesses(own, true, self._rounding), own, true

    def _impossible(self, own: Samples, true: Samples) -> Failure | None:
        """Where the reference draws once, by `multinomial`, all that it can give is known."""
        self._call(self._reference, self._as_written, 0, first := Enumerated(0))
        if (
            len(first.mode.choices) != 1
            or (most := int(first.mode.choices[0])) > _MOST_CLASSES
            or self._problem.op.random > 1
        ):
            return None

        def supports(problem: Problem) -> Samples:
            return self._collected([self._call(self._reference, problem, 0, Enumerated(n)) for n in range(most + 1)])

        possible = supports(self._as_written)
        for key in (key for key in self._keys if not self._rounding[key]):
            wrong = ~_among(own[key], possible[key]) & _among(true[key], possible[key]).all()
            for other in (supports(each)[key] for each in self._nudged if wrong.any()):
                # Near a tie at the cut, either side is right.
                wrong &= (_among(other, possible[key]) & _among(possible[key], other)).all(-1, keepdim=True)
            if wrong.any():
                given = f"{own[key][wrong][0].item():g}"
                return self._failure(key, f"has values that the reference cannot give, such as {given}")
        return None

    @functools.cached_property
    def _as_written(self) -> Problem:
        """In fp32, if the reference does not take the cell's dtypes."""
        runs = self._reference.observe(self._problem, self._trial.outlines, Variant()).complete
        return self._problem if runs else self._in_fp32(0)

    @functools.cached_property
    def _nudged(self) -> list[Problem]:
        """Two imagined sound kernels, which settle each near tie in opposite ways."""
        rounds = bool(self._trial.expected and self._trial.expected.summary.has_halves)
        return [self._in_fp32(sign * max(_NUDGE, self._roundoff * rounds)) for sign in (1, -1)]

    def _in_fp32(self, nudge: float) -> Problem:
        generator, values = torch.Generator().manual_seed(self._problem.seed), {}
        for name, tensor in self._problem.tensors.items():
            if takes_any_dtype(tensor):
                noise = torch.rand(tensor.shape, generator=generator).mul_(2).sub_(1).to(tensor.device)
                values[name] = tensor.float() * (1 + nudge * noise)
                # Tiny scores are all tied, once their exponentials are taken.
                values[name] += noise * (nudge and nudge / abs(nudge) * _NUDGE) * (tensor < 0).any()
        return self._problem.with_values(values)

    def _samples(self, problem: Problem, calls: range) -> Samples:
        return self._collected([self._call(self._reference, problem, number, Variant()) for number in calls])

    def _call(self, caller: Caller, problem: Problem, number: int, variant: Variant) -> dict[Key, Tensor]:
        problem = problem.reseeded(number)
        if (seen := caller.observe(problem, self._trial.outlines, variant)).complete:
            return {key: distribution.part_of(self._result(seen, key)) for key in self._keys}
        if caller is self._reference:
            raise CannotJudgeError(f"the reference does not run as it is written: {seen.breakdowns[0].message}")
        if self._trial.profile.is_searched and (refusal := self._trial.refusal_in(seen, problem, variant)):
            raise CannotJudgeError(f"the kernel raised {refusal}")
        raise RunFailedError(seen)

    def _result(self, seen: Observation, key: Key) -> Tensor:
        if key[0] == "output":
            return seen.outputs[key[1]]
        return seen.gradients[key[1]] if key[1] in seen.gradients else torch.zeros_like(self._problem.tensors[key[1]])

    def _collected(self, calls: Sequence[Mapping[Key, Tensor]]) -> Samples:
        return {key: torch.stack([each[key] for each in calls], -1) for key in self._keys}

    def _failure(self, key: Key, remark: str) -> Failure:
        phase = "forward" if key[0] == "output" else "backward"
        return self._trial.failure("wrong_distribution", self._variant, tensor=key[1], phase=phase, remark=remark)


def _beyond(excess: distribution.Scores, allowed: float) -> dict[Key, distribution.Difference]:
    """The clearest for each result. The stages share an input's chance of a false alarm."""
    found = reversed(distribution.differences(excess, allowed))
    return {each.key: each for each in found if each.p_value < distribution.FALSE_ALARMS / len(_STAGES)}


def _among(values: Tensor, others: Tensor) -> Tensor:
    ordered = others.sort().values.contiguous()
    return (
        ordered.gather(-1, torch.searchsorted(ordered, values.contiguous()).clamp_(max=ordered.shape[-1] - 1)) == values
    )
