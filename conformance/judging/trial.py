"""One profile of one cell on one rank: what the checks work with."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from conformance.api.op import Profile
from conformance.judging.observation import Bench, Observation, equal
from conformance.judging.variant import Replaced, Variant
from conformance.oracle.compare import Error, compare
from conformance.oracle.floor import Due, Exact, Key, evaluate
from conformance.oracle.precision import dtype_name
from conformance.oracle.problem import Problem
from conformance.results.model import Failure, Measurement, NotFinite, ObservedDtypes

Value = TypeVar("Value")
Finding = Failure | Measurement
_NEARLY_SUBNORMAL = 2.0**-10  # in fp16


class RunFailedError(Exception):
    """A further run that a check asked for did not finish, on this rank or another."""

    def __init__(self, seen: Observation, variant: Variant) -> None:
        self.seen, self.variant = seen, variant


class ProfileTrial:
    def __init__(self, bench: Bench, problem: Problem, oracle: Callable[[Problem], dict[Key, Due]]) -> None:
        self.bench, self.problem, self._oracle = bench, problem, oracle
        self.skipped: list[str] = []
        self.raised_later = False
        self.check = ""  # the one under way
        self._due = None if problem.op.recover else oracle(problem)
        if self._due is None:
            outline = evaluate(problem, torch.float32, Exact())
        else:
            outline = {key: due.truth for key, due in self._due.items()}
        self.shapes = {name: value.shape for (kind, name), value in outline.items() if kind == "output"}
        bench.device.seed(problem.seed + 1)
        self.true_gradients = [value for (kind, _), value in outline.items() if kind == "gradient"]
        self.first = bench.observe(problem, self.shapes, Variant())
        self.dtypes = ObservedDtypes(inputs=dtype_names(problem.tensors), outputs=dtype_names(self.first.outputs))

    @property
    def profile(self) -> Profile:
        return self.problem.profile

    @property
    def rank(self) -> int:
        return self.bench.device.rank

    def run(self, **replaced: Tensor) -> Observation:
        return self.run_variant(Replaced(list(replaced), self.check), self.problem.with_values(replaced))

    def refuses(self, **replaced: Tensor) -> bool:
        seen = self.bench.observe(self.problem.with_values(replaced), self.shapes, Replaced(list(replaced), self.check))
        return seen.raised is not None and seen.raised.phase == "forward"

    def gather(self, value: Value) -> list[Value]:
        return self.bench.link.gather(value, None)

    def run_variant(self, variant: Variant, problem: Problem | None = None) -> Observation:
        seen = self.bench.observe(problem or self.problem, self.shapes, variant)
        if not seen.complete:
            self.raised_later = True
            raise RunFailedError(seen, variant)
        return seen

    @cached_property
    def first_errors(self) -> dict[Key, Error]:
        return self.errors(self.first, self.problem)

    def errors(self, seen: Observation, problem: Problem) -> dict[Key, Error]:
        """The error of each tensor that `seen` got as far as computing, unless it repeats the first run's."""
        if seen.misshapen or not seen.outputs:
            return {}
        repeated = set() if seen is self.first else self._repeated(seen, problem)
        if repeated and repeated >= self.first_errors.keys():
            return {}
        if recover := problem.op.recover:
            due = self._oracle(problem.with_values(recover(problem.profile, seen)))
        else:
            due = self._due_for(problem)
        errors = {}
        for (kind, name), expected in due.items():
            if (kind, name) in repeated:
                continue
            if kind == "output":
                got = seen.outputs[name]
                errors[kind, name] = compare(got, expected, problem.precision.largest_output(got.dtype))
            elif seen.complete:
                operand = problem.tensors[name]
                got = seen.gradients.get(name, torch.zeros_like(operand))  # None is autograd's way to say zero
                errors[kind, name] = compare(got, expected, problem.precision.largest_gradient(operand.dtype))
        return errors

    def _repeated(self, seen: Observation, problem: Problem) -> set[Key]:
        """The tensors that have the first run's values and floor, and so its error. Most runs have no others."""
        if problem.operands is not self.problem.operands or problem.repeated_upstream:
            return set()
        first, scale = self.first, problem.loss_scale
        found = {("output", name) for name, got in seen.outputs.items() if _same(got, first.outputs[name])}
        if problem.op.recover and len(found) < len(seen.outputs):
            return set()
        if scale == 1 or not self._underflows:
            both = [
                (name, got, first.gradients[name]) for name, got in seen.gradients.items() if name in first.gradients
            ]
            found |= {("gradient", name) for name, got, before in both if _same(got, before, scale)}
        return found

    def _due_for(self, problem: Problem) -> dict[Key, Due]:
        if self._due and problem is self.problem:
            return self._due
        # Backward is linear in the upstream gradient, and so is the floor until gradients are subnormal.
        if self._due and problem.loss_scale != 1 and not self._underflows:
            return {
                key: due.times(problem.loss_scale) if key[0] == "gradient" else due for key, due in self._due.items()
            }
        return self._oracle(problem)

    @cached_property
    def _underflows(self) -> bool:
        in_fp16 = torch.float16 in self.problem.precision.working
        return in_fp16 and any(0 < each.abs().mean() < _NEARLY_SUBNORMAL for each in self.true_gradients)

    def failure(
        self,
        message: str,
        tensor: str | None = None,
        likely: str | None = None,
        detail: str | None = None,
        **recipe: Any,
    ) -> Failure:
        place = {"profile": self.profile.name, "tensor": tensor, "rank": self.rank}
        return Failure.model_validate(
            {"message": message, "likely": likely, "detail": detail, "recipe": recipe} | place
        )

    def wrong_values(self, key: Key, error: Error, likely: str | None, variant: Variant) -> Failure:
        message = ", ".join(filter(None, [variant.description, f"{label(key)} {error.describe()}"]))
        return self.failure(message, key[1], likely, look_at="values", kind=key[0], **error.bounds, **variant.recipe)

    def measurement(self, tensor: str, error: Error) -> Measurement:
        figures = {name: getattr(error, name) for name in ("whole", "part", "relative", "max_abs")}
        rounded = {name: float(f"{value:.3g}") if value < 1e300 else None for name, value in figures.items()}
        count, rest = error.not_finite or (0, 0.0)
        return Measurement(
            profile=self.profile.name,
            tensor=tensor,
            rank=self.rank,
            elements=error.size,
            not_finite=NotFinite(elements=count, rest=float(f"{rest:.3g}")) if count else None,
            **rounded,
        )


def _same(got: Tensor, before: Tensor, scale: float = 1) -> bool:
    if got.dtype != before.dtype:
        return False
    return equal(got, before) if scale == 1 else equal(got.float() / scale, before.float())


def label(key: Key) -> str:
    kind, name = key
    return name if kind == "output" else f"{name}.grad"


def dtype_names(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    return {name: dtype_name(tensor.dtype) for name, tensor in tensors.items() if tensor.is_floating_point()}
