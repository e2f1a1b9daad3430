"""What is expected for one problem. Its tensors are worked out only when something needs them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from conformance.oracle.compare import Error, compare
from conformance.oracle.decoys import resolution
from conformance.oracle.floor import ExpectedTensors, floor_of, screen_of
from conformance.oracle.place import pieces
from conformance.oracle.problem import Problem
from conformance.oracle.quantisers import codes_and_scales, settled, zero_scale
from conformance.oracle.reference import Key, Outline
from conformance.oracle.runs import Runs, runs_of

Value = TypeVar("Value")
Results = Mapping[Key, tuple[Tensor, float]]  # a kernel's, each with the value beyond which it may be inf


@dataclass(frozen=True)
class Magnitude:
    """Of a tensor's finite elements."""

    largest: float
    mean: float

    @classmethod
    def of(cls, values: Tensor) -> "Magnitude":
        if not values.numel():
            return cls(0, 0)
        sizes = (part.nan_to_num(0, 0, 0).abs_() for (part,) in pieces(values))
        found = torch.stack([torch.stack([each.amax(), each.sum()]) for each in sizes])
        return cls(found[:, 0].amax().item(), found[:, 1].sum().item() / values.numel())


@dataclass(frozen=True)
class Summary:
    outlines: dict[str, Outline]
    gradients: dict[str, Magnitude]
    largest_step: float = 0.0  # of the values in fp16 on the way to a gradient
    void: tuple[Key, ...] = ()  # the results that have no finite element
    decides: bool = False  # the reference has kinks, or chooses among values
    unwidened: tuple[str, ...] = ()  # the operators that ran as they are
    has_halves: bool = False  # the reference as written rounds to half precision


class Expected:
    def __init__(self, problem: Problem) -> None:
        """It raises CannotJudgeError if the reference fails. So may anything that needs the floor."""
        self.problem, self._is_floor_required = problem, False
        self.summary = self.fact("summary", self._summarise)

    @cached_property
    def screen(self) -> ExpectedTensors:
        return screen_of(self._runs)

    @cached_property
    def floor(self) -> ExpectedTensors:
        floor = floor_of(self._runs, self.screen)
        del self._runs  # it holds what each decision rests on
        return floor

    @property
    def has_floor(self) -> bool:
        return self._is_floor_required or "floor" in vars(self)

    def errors(self, results: Results, scale: float, *, screens: bool) -> dict[Key, Error]:
        """The gradients are `scale` times those of the problem. With `screens`, only a suspect gets the floor."""
        if screens and not self.has_floor:
            errors = self._compared(results, scale, self.screen)
            if all(each.budget_used <= self.problem.profile.times_budget for each in errors.values()):
                return errors
        return self._compared(results, scale, self.floor)

    def require_first_draw(self) -> None:
        """Raises CannotJudgeError if the problem is unfair in a way that the truth does not show."""
        self.fact("first draw", lambda: self.has_floor or self._runs.has_marks or bool(self._runs.first_draw))

    def require_floor(self) -> None:
        self.fact("floor", lambda: bool(self.floor))
        self._is_floor_required = True

    def unsettled(self) -> list[str]:
        """The outputs whose size a near tie can change."""
        if not self.summary.decides:
            return []
        self.require_floor()
        return self.fact(
            "unsettled", lambda: [name for (_, name), expected in self.floor.items() if expected.unsettled]
        )

    def resolutions(self) -> dict[Key, float | None]:
        working = self.problem.allowance.working[0]
        self.require_floor()
        return self.fact("decoys", lambda: {key: resolution(expected, working) for key, expected in self.floor.items()})

    def fact(self, question: object, find_out: Callable[[], Value]) -> Value:
        """Something else about the reference on this problem. `question` has a repr that tells it from others."""
        return find_out()

    @cached_property
    def _runs(self) -> Runs:
        return runs_of(self.problem)

    def _compared(self, results: Results, scale: float, floor: ExpectedTensors) -> dict[Key, Error]:
        results, errors = dict(results), dict[Key, Error]()
        codes, scales = codes_and_scales(self.summary.outlines)
        if len(scales) == 1 and {key := ("output", scales[0]), of_codes := ("output", str(codes))} <= results.keys():
            got, largest = results[key]
            results[key] = settled(got, floor[key].truth, results[of_codes][0], floor[of_codes].truth), largest
        with self.problem.place.on_all_cores(self.problem.elements):
            for key, (got, largest) in results.items():
                errors[key] = compare(got, floor[key], largest, scale if key[0] == "gradient" else 1)
                if key[0] == "output" and key[1] in scales and errors[key].budget_used <= 1:
                    errors[key] = zero_scale(got, floor[key].truth) or errors[key]
        return errors

    def _summarise(self) -> Summary:
        seen, truths = self._runs.seen, {key: expected.truth for key, expected in self.screen.items()}
        with self.problem.place.on_all_cores(self.problem.elements):
            return Summary(
                self._runs.truth.outlines,
                {name: Magnitude.of(truth) for (kind, name), truth in truths.items() if kind == "gradient"},
                seen.largest_step,
                tuple(key for key, t in truths.items() if not (math.isfinite(t.sum()) or t.isfinite().any())),
                bool(seen.deciders),
                (*seen.unwidened,),
                bool(seen.halves),
            )


Oracle = Callable[[Problem], Expected]
