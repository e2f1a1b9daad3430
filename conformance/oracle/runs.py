"""The runs of a reference on one problem: the truth, and the imagined sound kernels."""

import contextlib
import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from conformance.oracle.elements import Disturbance
from conformance.oracle.kinks import OtherSide, Truth
from conformance.oracle.marks import Draw, Exact, may_be_rounded
from conformance.oracle.place import NeedsHostError
from conformance.oracle.problem import Problem, derive_seed
from conformance.oracle.products import NarrowProducts
from conformance.oracle.reference import (
    Evaluation,
    Key,
    evaluate,
    evaluate_in_batch,
    evaluate_widened,
    is_from_the_reference,
    takes_store,
)
from conformance.oracle.unmarked import Rounding
from conformance.oracle.widening import Widening, narrow
from conformance.spec import policy
from conformance.spec.formats import FORMATS, dtype_name, is_narrow
from conformance.spec.precision import Precision

Values = Mapping[Key, Tensor]
_MOST_BATCHED_ELEMENTS = 50_000


class CannotJudgeError(Exception):
    """The kernel is not at fault: its reference fails, or a derived profile is no fair test in this precision."""


class NotFiniteError(CannotJudgeError):
    """A derived profile's truth is such that it tests nothing."""


class Runs:
    """Those of a reference whose roundings are found by a rule, from watching its operators."""

    has_marks = False

    def __init__(self, problem: Problem, seen: Truth, nominal: Precision | None, truth: Evaluation) -> None:
        self.problem, self.seen, self.truth, self._nominal = problem, seen, truth, nominal
        self._seed = derive_seed(problem.seed, "draws")
        self._must_fit = problem.profile.is_derived and problem.loss_scale == 1
        self.setbacks: list[str] = []
        if self._must_fit:
            _require_fit(problem, truth, seen)

    def draws(self) -> Iterable[Values]:
        first = vars(self).pop("first_draw", None)
        return itertools.chain([first] if first else [], map(self.rounded, range(bool(first), self.problem.draws)))

    @cached_property
    def first_draw(self) -> Values:
        """It shows whether the reference holds up in fp32."""
        return self.rounded(0)

    def rounded(self, number: int, *, on_its_own_side: bool = False) -> Values:
        problem, allowance = self.problem, self.problem.allowance
        deciders = [] if on_its_own_side else self.seen.deciders
        rounding = Rounding(problem.op.floor, allowance.working, allowance.device, deciders, self._seed, number)

        def store(name: str, operand: Tensor) -> None:
            if name in problem.operands and may_be_rounded(problem, name):
                rounding.stored(operand)

        try:
            with self._products(number):
                values = self._evaluate(rounding, store).values
        except Exception as error:
            if not is_from_the_reference(error):
                raise
            raise CannotJudgeError(
                f"on rounded values, the reference raised {type(error).__name__}: {error}"
            ) from error
        if self._must_fit and not number:
            self._require_to_hold_up(values)
        return values

    def _require_to_hold_up(self, draw: Values) -> None:
        truth = self.truth.values
        pairs = [(draw[key], each) for key, each in truth.items() if key in draw and draw[key].shape == each.shape]
        if any(_breaks_down(*each) for each in pairs):
            raise CannotJudgeError("the reference overflows or underflows in fp32")
        # A matrix that leaves fp32 no digit may leave fp64 none either.
        solves = any("linalg_" in name and "norm" not in name for name in self.seen.operators)
        errors = ((drawn.double() - true.double()).norm() / true.double().norm() for drawn, true in pairs[:1])
        if solves and any(each > policy.ILL_CONDITIONED for each in errors):
            raise CannotJudgeError("its matrix is so ill-conditioned that the truth may be wrong")

    def on_other_sides(self, numbers: range, *, keeps_order: bool = False) -> Iterator[Values]:
        device, deciders = self.problem.allowance.device, self.seen.deciders
        modes = (OtherSide(device, deciders, self._seed, each, keeps_order=keeps_order) for each in numbers)
        return self._that_finish(functools.partial(self._evaluate, each) for each in modes)

    def disturbed(self, count: int) -> Iterator[Values]:
        """With each operand and upstream gradient moved by one rounding."""
        disturbance = Disturbance(self.problem, self._nominal, multiplies_codes=not self.seen.rounds_codes)
        return self._that_finish([functools.partial(self._with, disturbance)] * count)

    def _with(self, disturbance: Disturbance) -> Evaluation:
        def disturb(name: str, tensor: Tensor) -> None:
            narrow(tensor).copy_(disturbance.jitter(narrow(tensor)))

        return self._evaluate(Widening(torch.float32, self.problem.allowance.device), disturb)

    def _evaluate(self, mode: Widening, before: Callable[[str, Tensor], None] | None = None) -> Evaluation:
        mode.rounds_codes = self.seen.rounds_codes
        profile = copy.copy(self.problem.profile)
        profile.has_fp32_options = True
        return evaluate_widened(replace(self.problem, profile=profile), mode, self._nominal, before)

    def _that_finish(self, runs: Iterable[Callable[[], Evaluation]]) -> Iterator[Values]:
        """A reference may refuse values that were disturbed, or be unable to go on from another choice at a tie."""
        for run in runs:
            try:
                yield run().values
            except Exception as error:
                if not is_from_the_reference(error):
                    raise
                self.setbacks.append(
                    f"the floor may be too tight, since in one of its runs the reference raised {type(error).__name__}"
                )

    def _products(self, number: int) -> contextlib.AbstractContextManager[object]:
        products = self.problem.allowance.precision.products
        return NarrowProducts(products, self.problem.seed, number) if products else contextlib.nullcontext()


class MarkedRuns(Runs):
    """Those of a reference that says itself where a kernel may round. It is not watched, which is quicker."""

    has_marks = True

    def draws(self) -> Iterable[Values]:
        problem, generator = self.problem, torch.Generator().manual_seed(self._seed)
        if (
            problem.differentiable
            and problem.elements <= _MOST_BATCHED_ELEMENTS
            and not problem.allowance.precision.products
        ):
            with contextlib.suppress(RuntimeError):  # vmap cannot run every reference
                return evaluate_in_batch(problem, problem.draws, generator)
        return (self._marked(number, generator) for number in range(problem.draws))

    def _marked(self, number: int, generator: torch.Generator) -> Values:
        with self._products(number):
            return evaluate(self.problem, torch.float32, Draw(self.problem, generator)).values

    def _with(self, disturbance: Disturbance) -> Evaluation:
        return evaluate(self.problem, torch.float32, disturbance)


def runs_of(problem: Problem) -> Runs:
    """It works out the truth, and raises CannotJudgeError if that is no fair test."""
    with problem.place.on_all_cores(problem.elements):
        if takes_store(problem.op, problem.operands):
            truth = evaluate(problem, torch.float64, store := Exact())
            if store.used:
                unwatched = Truth()
                unwatched.is_pointwise, unwatched.largest_exponent = False, store.largest_exponent
                return MarkedRuns(problem, unwatched, Precision(), truth)
            del truth
        return Runs(problem, *widened_truth(problem))


def widened_truth(
    problem: Problem, before: Callable[[str, Tensor], None] | None = None
) -> tuple[Truth, Precision | None, Evaluation]:
    """With the dtypes that the reference is shown: the cell's if it takes them, or else one for all its tensors."""
    inputs, errors = problem.allowance.precision.inputs, []
    for nominal in (None, Precision(inputs, inputs), Precision()) if problem.op.shows_dtypes else (Precision(),):
        try:
            truth = evaluate_widened(problem, mode := Truth(problem.allowance.device), nominal, before)
            if mode.multiplies_codes:  # sound kernels quantise the operands of a product at scales of their own
                (mode := Truth(problem.allowance.device)).rounds_codes = False
                truth = evaluate_widened(problem, mode, nominal, before)
            return mode, nominal, truth
        except NeedsHostError:
            raise
        except Exception as error:
            errors.append(error)
    try:
        evaluate(problem, torch.float32, Exact())
    except Exception as error:
        raise CannotJudgeError(f"the reference raised {type(error).__name__}: {error}") from error
    first = errors[0]
    raise CannotJudgeError(f"the reference does not run in fp64: {type(first).__name__}: {first}") from first


def _require_fit(problem: Problem, truth: Evaluation, seen: Truth) -> None:
    if seen.ambiguous:
        raise CannotJudgeError("the reference writes several values to one place")
    if not seen.has_its_derivative:
        raise CannotJudgeError("the reference clamps a norm unseen by autograd, as cosine_similarity does below eps")
    if seen.largest_exponent > policy.LARGEST_SCORE:
        raise CannotJudgeError("its scores are too large for a log-sum-exp in fp32")
    if seen.masks_whole_rows and not problem.op.masks_whole_rows:
        raise CannotJudgeError("it fills a whole row of scores with a mask's number, which the example does not")
    usual = min(each.largest for each in problem.allowance.working) / policy.HEADROOM
    for (kind, name), value in truth.values.items():
        if not (value.is_floating_point() and value.numel()):
            continue
        own = FORMATS.get(dtype_name(truth.outlines[name].dtype)) if kind == "output" else None
        largest = (
            own.largest * (1 + own.eps / 4) if own and is_narrow(own.dtype) else usual
        )  # it is scaled to fill that range
        least, most = value.aminmax()
        if least.isnan():
            if (kind, name) not in problem.op.results_with_nan() or (kind == "output" and value.isnan().all()):
                raise NotFiniteError("the reference gives NaN")
            least, most = (value := value.nan_to_num(0, math.inf, -math.inf)).aminmax()
        if (least.isinf() or most.isinf()) and not value.isfinite().any():
            raise NotFiniteError(f"the reference gives {least.item()}")
        # An infinity of the reference's own is a mask, or the logarithm of one. So is the end of the dtype's range.
        sizes = value.nan_to_num(0, 0, 0).abs() if max(-least, most) > largest else None
        if sizes is not None and ((sizes > largest) & (sizes != (own.largest if own else 0))).any():
            raise CannotJudgeError("its true results do not fit the dtype")


def _breaks_down(drawn: Tensor, truth: Tensor) -> bool:
    return not drawn.sum().isfinite() and bool((truth.isfinite() & ~drawn.isfinite()).any())
