"""What is due for one problem. Its tensors are worked out only when something needs them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from torch import Tensor

from conformance.oracle.compare import Error, compare
from conformance.oracle.decoys import resolution
from conformance.oracle.floor import Due, compute_due
from conformance.oracle.problem import Problem
from conformance.oracle.reference import Key, Outline

Value = TypeVar("Value")
Dues = dict[Key, Due]
Results = Mapping[Key, tuple[Tensor, float]]  # a kernel's, each with the value beyond which it may be inf


@dataclass(frozen=True)
class Magnitude:
    """Of a tensor's finite elements."""

    largest: float
    mean: float

    @classmethod
    def of(cls, values: Tensor) -> "Magnitude":
        sizes = values.nan_to_num(0, 0, 0).abs_()
        return cls(sizes.max().item(), sizes.mean().item()) if values.numel() else cls(0, 0)


@dataclass(frozen=True)
class Summary:
    outlines: dict[str, Outline]
    gradients: dict[str, Magnitude]
    largest_step: float = 0.0  # of the values in fp16 on the way to a gradient
    void: tuple[Key, ...] = ()  # the results that have no finite element
    unsettled: tuple[str, ...] = ()  # the outputs whose size a near tie can change
    setbacks: tuple[str, ...] = ()


class Expected:
    def __init__(self, problem: Problem) -> None:
        """It raises CannotJudgeError if the reference fails."""
        self.problem = problem
        self.summary = self._summarise()

    @cached_property
    def dues(self) -> Dues:
        return compute_due(self.problem)

    def errors(self, results: Results, scale: float) -> dict[Key, Error]:
        """The gradients are `scale` times those of the problem."""
        return {
            key: compare(got, self.dues[key], largest, scale if key[0] == "gradient" else 1)
            for key, (got, largest) in results.items()
        }

    def resolutions(self) -> dict[Key, float | None]:
        working = self.problem.allowance.working[0]
        return self.fact("decoys", lambda: {key: resolution(due, working) for key, due in self.dues.items()})

    def fact(self, question: object, find_out: Callable[[], Value]) -> Value:
        """Something else about the reference on this problem. `question` has a repr that tells it from others."""
        return find_out()

    def _summarise(self) -> Summary:
        return Summary(
            {name: due.outline for (_, name), due in self.dues.items() if due.outline},
            {name: Magnitude.of(due.truth) for (kind, name), due in self.dues.items() if kind == "gradient"},
            max((due.largest_step for due in self.dues.values()), default=0.0),
            tuple(key for key, due in self.dues.items() if due.truth.numel() and not due.truth.isfinite().any()),
            tuple(name for (_, name), due in self.dues.items() if due.unsettled),
            tuple(dict.fromkeys(each for due in self.dues.values() for each in due.setbacks)),
        )


Oracle = Callable[[Problem], Expected]
