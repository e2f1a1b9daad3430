"""One profile of one cell on one rank: what the checks work with."""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from conformance.checking.observation import Caller, Observation, Outlines, equal
from conformance.checking.refusals import Traced, is_declined_by_a_compiler
from conformance.checking.variant import Replaced, Variant
from conformance.checking.verdict import CheckConfig
from conformance.oracle.compare import Error
from conformance.oracle.expected import Expected, Magnitude, Oracle, Summary
from conformance.oracle.marks import Exact
from conformance.oracle.problem import Problem
from conformance.oracle.reference import Key, evaluate
from conformance.results.failure import Failure, FailureKind, Raised, Skip
from conformance.results.model import Measurement, NotFinite, ObservedDtypes, Trait
from conformance.spec import policy
from conformance.spec.formats import FP16, FP32, dtype_name
from conformance.spec.op import Profile

Value = TypeVar("Value")
Records = list[Failure | Measurement]  # what a check returns
_NEARLY_SUBNORMAL = 2.0**-10  # in fp16
_NO_MASK = "a store has no mask or the wrong one, or a buffer is too small"
_LOST = 0.5  # a relative error
_NARROWLY = 3  # times the budget; more draws would not mend a worse failure


class RunFailedError(Exception):
    """A further run that a check asked for did not finish, on this rank or another."""

    def __init__(self, seen: Observation) -> None:
        self.seen = seen


class ProfileTrial:
    def __init__(
        self,
        caller: Caller,
        problem: Problem,
        expected: Expected | None,
        oracle: Oracle,
        config: CheckConfig,
        *,
        is_reported: bool,
    ) -> None:
        """`expected` is None for an op whose reference needs what the kernel drew. Reported figures need the floor."""
        self.caller, self.problem, self.oracle, self.expected, self.limits = (
            caller,
            problem,
            oracle,
            expected,
            config.limits,
        )
        self._screens, self._is_reported = config.screens, is_reported
        self.differences: dict[Trait, list[Failure]] = {}  # that speak against each trait that was looked at
        self.overwrites: dict[str, tuple[str, Variant]] = {}  # each tensor that a run wrote to, and in which phase
        self.overruns: Records = []
        self.repeats: list[Observation] = []  # the runs on the same operands that an op's own check has made
        self.skips: list[Skip] = []
        self.notes: list[str] = []
        self.raised_later = False
        self.refusal: Raised | None = None  # of a searched input's further call
        self.has_own_draws = False
        self.sampled: list[Failure] | None = None  # what its distribution then shows
        self.check = ""  # the one under way
        self.negligible: Mapping[Key, float] = {}  # errors up to these sizes do not count
        summary = expected.summary if expected else _summary_in_fp32(problem)
        self.outlines, self.true_gradients = summary.outlines, summary.gradients
        self.largest_step = summary.largest_step
        caller.device.seed(problem.seed + problem.seed_offset)
        self.first = caller.observe(problem, self.outlines, Variant())
        self.note_writes(self.first, Variant())
        self.dtypes = ObservedDtypes(inputs=dtype_names(problem.tensors), outputs=dtype_names(self.first.outputs))

    @property
    def profile(self) -> Profile:
        return self.problem.profile

    @property
    def rank(self) -> int:
        return self.caller.device.rank

    @property
    def has_backward(self) -> bool:
        return len(self.first.detached) < sum(each.has_gradient for each in self.outlines.values())

    def run(self, **replaced: Tensor) -> Observation:
        seen = self.run_variant(Replaced(list(replaced)), self.problem.with_values(replaced))
        self.repeats += [seen] * (not replaced)
        return seen

    def run_the_reference(self, variant: Variant) -> Observation:
        """A plain one as it is written, in the kernel's place."""
        caller = replace(
            self.caller, kernel=self.problem.op.plain, remedy=None, watched=contextlib.nullcontext, margins=None
        )
        return caller.observe(self.problem, self.outlines, variant)

    def refuses(self, **replaced: Tensor) -> bool:
        seen = self.caller.observe(self.problem.with_values(replaced), self.outlines, Replaced(list(replaced)))
        return seen.stopped is not None and seen.stopped.in_forward

    def refusal_in(self, seen: Observation, problem: Problem, variant: Variant) -> Raised | None:
        """The error with which every rank turned that run down, on purpose or like the reference. All must call it."""
        stopped = seen.stopped
        if not all(self.gather(bool(stopped and stopped.in_forward and stopped.failure.raised))):
            return None
        assert stopped is not None
        unwatched = replace(self.caller, margins=None)  # whose frames would hide which call raised
        unwatched.observe(problem, self.outlines, traced := Traced(variant))
        is_refused = getattr(traced, "is_refused", None)
        is_refused = is_declined_by_a_compiler(stopped.module) if is_refused is None else is_refused
        if all(self.gather(is_refused)):
            return stopped.failure.raised
        if self.problem.op.plain is not None and type(variant) is not Variant:  # what it cannot take, no kernel owes
            control = self.run_the_reference(variant).stopped
            is_refused |= bool(control and control.failure.cause == stopped.failure.cause)
        return stopped.failure.raised if all(self.gather(is_refused)) else None

    def gather(self, value: Value) -> list[Value]:
        return self.caller.link.gather(value)

    def run_variant(
        self, variant: Variant, problem: Problem | None = None, outlines: Outlines | None = None, **more: Any
    ) -> Observation:
        seen = self.caller.observe(problem or variant.pose(self.problem), outlines or self.outlines, variant, **more)
        if not seen.complete:
            self.raised_later = True
            raise RunFailedError(seen)
        self.note_writes(seen, variant)
        return seen

    def run_unless_refused(self, variant: Variant, **more: Any) -> Observation | None:
        try:
            return self.run_variant(variant, **more)
        except RunFailedError as error:
            if self.refusal_in(error.seen, self.problem, variant):
                return None
            raise

    def note_writes(self, seen: Observation, variant: Variant) -> None:
        for name, phase in seen.overwritten.items():
            self.overwrites.setdefault(name, (phase, variant))
        for phase, tensor in () if self.overruns else seen.overruns.items():
            self.overruns.append(self.failure("overrun", variant, phase=phase, remark=tensor, likely=_NO_MASK))

    @cached_property
    def first_errors(self) -> dict[Key, Error]:
        return self.errors(self.first, self.problem, screens=not self._is_reported)

    @cached_property
    def first_errors_by_floor(self) -> dict[Key, Error]:
        """For weighing a suspect run against the first one."""
        is_screened = any(each.is_screened for each in self.first_errors.values())
        return self.errors(self.first, self.problem, screens=False) if is_screened else self.first_errors

    def errors(
        self, seen: Observation, problem: Problem, unwanted: Collection[Key] = (), *, screens: bool = True
    ) -> dict[Key, Error]:
        """The error of each tensor that `seen` got as far as computing, unless it repeats the first run's."""
        if seen.misshapen or not seen.outputs:
            return {}
        repeated = set() if seen is self.first else {*self._repeated(seen, problem), *unwanted}
        if repeated and repeated >= self.first_errors.keys():
            return {}
        errors = self._compared(seen, repeated, problem, screens=screens and self._screens)
        finer: dict[str, Any] = {}
        if all(error.budget_used <= problem.profile.times_budget for error in errors.values()):
            return errors
        if any(error.bound.part == "element" for error in errors.values()):
            finer["per_element"] = True
        if any(error.size <= policy.FEW_ELEMENTS and 1 < error.budget_used < _NARROWLY for error in errors.values()):
            finer["draws"] = policy.DRAWS**2
        return self._compared(seen, repeated, replace(problem, **finer), screens=False) if finer else errors

    def _compared(self, seen: Observation, repeated: set[Key], problem: Problem, *, screens: bool) -> dict[Key, Error]:
        allowance, results, (expected, scale) = problem.allowance, {}, self._expected_for(problem, seen)
        for name in expected.summary.outlines:
            results["output", name] = seen.outputs[name], allowance.largest_output(seen.outputs[name].dtype)
        for name in expected.summary.gradients if seen.complete else ():
            operand = problem.tensors[name]
            got = seen.gradients[name] if name in seen.gradients else torch.zeros_like(operand)  # as autograd has it
            results["gradient", name] = got, allowance.largest_gradient(operand.dtype)
        errors = expected.errors(
            {key: each for key, each in results.items() if key not in repeated}, scale, screens=screens
        )
        self.notes += [setback for each in errors.values() for setback in each.setbacks]
        nothing = Error(0.0, 0.0, 0.0, 0.0, is_screened=True)
        return {key: nothing if self._is_noise(key, each) else each for key, each in errors.items()}

    def _is_noise(self, key: Key, error: Error) -> bool:
        """That of fp32, at the size of the example's result or of this one."""
        # Special values make single elements cancel, and so does what autograd makes of a kernel for inference.
        is_of_an_element, profile = error.bound.part == "element", self.profile
        if is_of_an_element and (profile.has_special_values or key[1] in profile.unasked_gradients):
            return True
        if key not in self.negligible or error.budget_used <= 1 or (is_of_an_element and key[0] == "gradient"):
            return False
        worst = error.worst if is_of_an_element else None
        if worst and abs(worst.expected) < abs(worst.got) < policy.FP32_JITTER * self.negligible[key]:
            return True  # it is what is left of terms that cancel
        share = policy.FP32_JITTER**2 * FP32.eps / 2
        # A result that is smaller than its error has cancelled, and its terms were larger. One that is lost has not.
        factor = policy.FP32_JITTER if error.relative > 1 else share if error.relative > _LOST else 1
        if profile.has_special_values:  # at a length of 1, one term that cancels has what the example's many shared
            factor = max([factor, *(n for size, n in self.problem.op.sizes.items() if profile.settings[size] == 1 < n)])
        return error.max_abs < factor * self.negligible[key] or error.relative < share

    def noise_of_fp32(self) -> dict[Key, float]:
        """At the size of the first run's results. Another formula keeps that noise where the results cancel."""
        sides: dict[Any, Any] = {"output": self.first.outputs, "gradient": self.first.gradients}
        tensors = {(kind, name): t for kind in sides for name, t in sides[kind].items() if t.is_floating_point()}
        unit = policy.FP32_JITTER * FP32.eps / 2
        return {key: unit * Magnitude.of(each.detach().float()).mean for key, each in tensors.items()}

    def _repeated(self, seen: Observation, problem: Problem) -> set[Key]:
        """The tensors that have the first run's values and floor, and so its error. Most runs have no others."""
        if problem.operands is not self.problem.operands or problem.repeated_upstream:
            return set()
        first, scale = self.first, problem.loss_scale
        found = {("output", name) for name, got in seen.outputs.items() if _same(got, first.outputs[name])}
        if problem.op.recover and len(found) < len(seen.outputs):
            return set()
        if scale == 1 or not self.underflows:
            both = [
                (name, got, first.gradients[name]) for name, got in seen.gradients.items() if name in first.gradients
            ]
            found |= {("gradient", name) for name, got, before in both if _same(got, before, scale)}
        return found

    def _expected_for(self, problem: Problem, seen: Observation) -> tuple[Expected, float]:
        """With the factor by which its gradients are to be scaled."""
        if recover := problem.op.recover:
            return self.oracle(problem.with_values(recover(problem.profile, seen))), 1
        # Backward is linear in the upstream gradient, and so is the floor until gradients are subnormal.
        if self.expected and (problem is self.problem or (problem.loss_scale != 1 and not self.underflows)):
            is_finer = problem.per_element or problem.draws != self.problem.draws
            return self.oracle(replace(problem, loss_scale=1.0)) if is_finer else self.expected, problem.loss_scale
        return self.oracle(problem), 1

    @cached_property
    def first_expected(self) -> Expected:
        return self._expected_for(self.problem, self.first)[0]

    @cached_property
    def underflows(self) -> bool:
        """Whether some gradient is about subnormal in fp16, unless the loss is scaled."""
        in_fp16 = FP16 in self.problem.allowance.working
        return in_fp16 and any(0 < each.mean < _NEARLY_SUBNORMAL for each in self.true_gradients.values())

    def skip(self, reason: str) -> None:
        """The check under way cannot run here."""
        self.skips.append(Skip(kind="check", name=self.check, reason=reason))

    def leave_out(self, variant: Variant, reason: object) -> None:
        """One of the runs of the check under way shows nothing."""
        self.notes.append(f"{self.check} is not judged {variant.describe()}: {reason}")

    def failure(self, kind: FailureKind, variant: Variant | None = None, **fields: Any) -> Failure:
        code, how = (variant.code, variant.describe()) if variant else (None, "")
        return Failure(kind=kind, profile=self.profile.name, rank=self.rank, variant=code, how=how, **fields)

    def wrong_values(self, key: Key, error: Error, variant: Variant, **fields: Any) -> Failure:
        assert error.worst is not None
        count, extent = error.finer or error.not_finite or (0, 0.0)
        return self.failure(
            "not_finite" if error.not_finite else "wrong_values",
            variant,
            phase="forward" if key[0] == "output" else "backward",
            tensor=key[1],
            got=_figure(error.worst.got),
            due=_figure(error.worst.expected),
            at=error.worst.index,
            remark=f"{count:,} of {error.size:,} elements" if count else None,
            times_floor=extent if error.finer else error.part if error.bound.elements else error.whole,
            bound=error.bound,
            **fields,
        )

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


def _summary_in_fp32(problem: Problem) -> Summary:
    plain = evaluate(problem, torch.float32, Exact())
    gradients = {name: Magnitude.of(value) for (kind, name), value in plain.values.items() if kind == "gradient"}
    return Summary(plain.outlines, gradients)


def _figure(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.7g}"


def _same(got: Tensor, before: Tensor, scale: float = 1) -> bool:
    if got.dtype != before.dtype:
        return False
    return equal(got, before) if scale == 1 else equal(got.float() / scale, before.float())


def dtype_names(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    return {name: dtype_name(tensor.dtype) for name, tensor in tensors.items() if tensor.is_floating_point()}
