"""Inputs, and what is expected on them, kept in one process for the next kernel or the next check."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from conformance.oracle.cache import fingerprint, size_of
from conformance.oracle.expected import Expected, Value
from conformance.oracle.floor import ExpectedTensors
from conformance.oracle.problem import Problem
from conformance.oracle.runs import CannotJudgeError


class Kept:
    """Once it is full it takes no more. Each kernel meets the inputs in one order, so evicting would lose them all."""

    def __init__(self, room: int, *, only_rerun: bool = False) -> None:
        self._room, self._only_rerun = room, only_rerun
        self._values: dict[object, Any] = {}
        self._drawn: set[int] = set()  # the ids of the operands that it holds

    def problem(self, key: object, draw: Callable[[], Problem]) -> Problem:
        problem = self._values.get(key) or draw()
        if key not in self._values and self._is_wanted(problem) and self._takes(key, problem, problem.nbytes):
            self._drawn.add(id(problem.operands))
        return problem

    def expected(self, problem: Problem) -> Expected:
        if not self._is_wanted(problem):
            return Expected(problem)
        if id(problem.operands) in self._drawn:
            how = (problem.loss_scale, problem.backward, problem.seed_offset, problem.per_element, problem.draws)
            return _KeptExpected(problem, (id(problem.operands), *how, problem.repeated_upstream), self)
        if problem.place.is_host and problem.nbytes < self._room:
            return _KeptExpected(problem, fingerprint(problem, ""), self)
        return Expected(problem)

    def get(self, key: object, compute: Callable[[], Value], size: Callable[[Value], int]) -> Value:
        """That the input is unfair is kept too."""
        if key not in self._values:
            try:
                value = compute()
            except CannotJudgeError as error:
                self._values[key] = type(error)(*error.args)
                raise
            self._takes(key, value, size(value))
            return value
        if isinstance(found := self._values[key], CannotJudgeError):
            raise type(found)(*found.args)
        return found  # type: ignore[no-any-return]

    def give_up(self) -> None:
        """The device needs the memory."""
        self._values, self._drawn, self._room = {}, set(), 0

    def _is_wanted(self, problem: Problem) -> bool:
        return (problem.profile.rerun and problem.place.is_host) or not self._only_rerun

    def _takes(self, key: object, value: object, size: int) -> bool:
        if fits := size <= self._room:
            self._values[key], self._room = value, self._room - size
        return fits


class _KeptExpected(Expected):
    """It has its floor only once it is asked for that, so that no verdict depends on the kernels before it."""

    def __init__(self, problem: Problem, key: object, kept: Kept) -> None:
        self._key, self._kept = key, kept
        super().__init__(problem)

    @cached_property
    def screen(self) -> ExpectedTensors:
        return self._kept.get((self._key, "screen"), lambda: super(_KeptExpected, self).screen, size_of)

    @cached_property
    def floor(self) -> ExpectedTensors:
        return self._kept.get((self._key, "floor"), lambda: super(_KeptExpected, self).floor, size_of)

    def fact(self, question: object, find_out: Callable[[], Value]) -> Value:
        found: Value = self._kept.get((self._key, repr(question)), find_out, _size_of_a_fact)
        return found


def _size_of_a_fact(fact: Any) -> int:
    return sum(getattr(each, "nbytes", 0) for each in (fact.values() if isinstance(fact, dict) else [fact]))
