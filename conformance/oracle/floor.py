"""The reference's results, and the rounding floor around them. docs/oracle.md gives the formula."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from conformance.oracle.bias import sample, sound_bias
from conformance.oracle.elements import DISTURBED_RUNS, disturbed_runs
from conformance.oracle.kinks import OtherSide, Truth
from conformance.oracle.marks import Draw, Exact, jitter_width, may_be_rounded
from conformance.oracle.operators import LARGEST_EXPONENT
from conformance.oracle.problem import Problem, derive_seed
from conformance.oracle.products import NarrowProducts
from conformance.oracle.reference import (
    Evaluation,
    Key,
    Outline,
    evaluate,
    evaluate_in_batch,
    evaluate_widened,
    is_from_the_reference,
    takes_store,
)
from conformance.oracle.rounding import jitter_variance
from conformance.oracle.ties import Ties
from conformance.oracle.unmarked import Rounding
from conformance.spec.formats import FLOAT8, FORMATS, FP32, dtype_name
from conformance.spec.op import DerivedOp, DerivedProfile
from conformance.spec.precision import Precision

_MOST_KINK_DRAWS = 8
_MOST_BATCHED_ELEMENTS = 50_000
_HUGE = 2**22  # elements, above which memory counts for more than time
_CHUNK = 2**17  # elements, which then stay in the processor's cache
_FLUSHED = 1e-34  # kernels flush fp32's subnormals, and so lose what they go on to make of them
_NOTHING = 1e-10  # of the largest gradient
_ZERO_IN_FP64 = 1e-14
Values = Mapping[Key, Tensor]


class CannotJudgeError(Exception):
    """The kernel is not at fault: its reference fails, or a derived profile is no fair test in this precision."""


class NotFiniteError(CannotJudgeError):
    """A derived profile's truth is such that it tests nothing."""


@dataclass(frozen=True)
class Due:
    truth: Tensor  # the reference in fp64
    variance: Tensor  # the floor, squared, per element
    fp32: Tensor | None = None  # the reference in fp32, in an fp32 cell, if it has marks and is not huge
    kinks: Tensor | None = None  # the variance that the other side of a kink adds, if any does
    outline: Outline | None = None  # of an output
    largest_step: float = 0.0  # of the values in fp16 on the way to a gradient
    # The gradient of an op that mixes elements. Sound formulas for it differ in which terms cancel exactly.
    may_cancel: bool = False
    bias: float | None = None  # that a sound kernel may have, where that is judged
    disturbed: Tensor | None = None  # the variance that one rounding of each operand gives, when judged `closely`
    integers: Tensor | None = None  # the truth of a result that has such, since fp64 holds them only up to 2^53
    ties: Ties | None = None
    unsettled: int = 0  # by how many elements near ties have changed its size
    setbacks: tuple[str, ...] = ()  # the runs that its floor had to do without


def compute_due(problem: Problem) -> dict[Key, Due]:
    if not isinstance(problem.op, DerivedOp) and takes_store(problem.op, problem.operands):
        store = Exact()
        truth = evaluate(problem, torch.float64, store)
        if store.used:
            return _from_marks(problem, truth, store.largest_exponent)
        del truth
    return _without_marks(problem)


def _from_marks(problem: Problem, truth: Evaluation, largest_exponent: float) -> dict[Key, Due]:
    roundoffs = _roundoffs(problem, largest_exponent)
    variances = _last_rounding(problem, truth, roundoffs)
    bias = _add_draws(problem, variances, truth.values, _marked_draws(problem), has_constant=False)
    is_huge = any(each.numel() > _HUGE for each in variances.values())
    # Beside an error of half precision, it makes no difference which reference that is measured from.
    fp32 = {} if is_huge or problem.allowance.working != (FP32,) else evaluate(problem, torch.float32, Exact()).values
    setbacks: list[str] = []
    disturbed = _disturbed(problem, truth.values, Precision(), roundoffs, setbacks, has_marks=True)
    dues = _dues(truth, variances, {}, bias, is_pointwise=False)
    return {
        key: replace(due, fp32=fp32.get(key), disturbed=disturbed.get(key), setbacks=(*setbacks,))
        for key, due in dues.items()
    }


def _roundoffs(problem: Problem, largest_exponent: float) -> float:
    """By how many of fp32's two sound kernels may differ."""
    return max(jitter_width(problem), 8 * largest_exponent)


def _disturbed(
    problem: Problem, truth: Values, shown: Precision | None, roundoffs: float, setbacks: list[str], *, has_marks: bool
) -> dict[Key, Tensor]:
    if not problem.closely:
        return {}
    # Another formula may be off by fp32's own error in the terms that cancel.
    spread = {
        key: each.double().nan_to_num(0, 0, 0).square().mean().expand(each.shape) * jitter_variance(roundoffs)
        for key, each in truth.items()
    }
    _add_misses(
        spread, truth, _that_finish(disturbed_runs(problem, shown, has_marks=has_marks), setbacks), 1 / DISTURBED_RUNS
    )
    return spread


def _that_finish(runs: Iterable[Callable[[], Evaluation]], setbacks: list[str]) -> Iterator[Values]:
    """A reference may refuse values that were disturbed, or be unable to go on from another choice at a tie."""
    for run in runs:
        try:
            yield run().values
        except Exception as error:
            if not is_from_the_reference(error):
                raise
            setbacks.append(
                f"the floor may be too tight, since in one of its runs the reference raised {type(error).__name__}"
            )


def _marked_draws(problem: Problem) -> Iterable[Values]:
    generator = torch.Generator().manual_seed(derive_seed(problem.seed, "draws"))
    is_small = sum(each.numel() for each in problem.tensors.values()) <= _MOST_BATCHED_ELEMENTS
    if problem.differentiable and is_small and not problem.allowance.precision.products:
        with contextlib.suppress(RuntimeError):  # vmap cannot run every reference
            return evaluate_in_batch(problem, problem.draws, generator)
    return (_marked_draw(problem, generator, number) for number in range(problem.draws))


def _marked_draw(problem: Problem, generator: torch.Generator, number: int) -> Values:
    with _products(problem, number):
        return evaluate(problem, torch.float32, Draw(problem, generator)).values


def _products(problem: Problem, number: int) -> contextlib.AbstractContextManager[object]:
    products = problem.allowance.precision.products
    return NarrowProducts(products, problem.seed, number) if products else contextlib.nullcontext()


def _without_marks(problem: Problem) -> dict[Key, Due]:
    allowance, seed = problem.allowance, derive_seed(problem.seed, "draws")
    mode, shown, truth = widened_truth(problem)
    if is_derived := isinstance(problem.profile, DerivedProfile) and problem.loss_scale == 1:
        _require_fit(problem, truth, mode)

    def rounded(number: int, *, on_its_own_side: bool = False) -> Values:
        deciders = [] if on_its_own_side else mode.deciders
        rounding = Rounding(problem.op.floor, allowance.working, allowance.device, deciders, seed, number)

        def store(name: str, operand: Tensor) -> None:
            if name in problem.operands and may_be_rounded(problem, name):
                rounding.stored(operand)

        try:
            with _products(problem, number):
                values = evaluate_widened(problem, rounding, shown, store).values
        except Exception as error:
            if not is_from_the_reference(error):
                raise
            raise CannotJudgeError(
                f"on rounded values, the reference raised {type(error).__name__}: {error}"
            ) from error
        if is_derived and not number and any(_breaks_down(values.get(key), each) for key, each in truth.values.items()):
            raise CannotJudgeError("the reference overflows or underflows in fp32")
        return values

    setbacks: list[str] = []
    other_integers: dict[Key, list[Tensor]] = {
        key: [] for key, each in truth.values.items() if not each.is_floating_point()
    }
    unsettled = dict.fromkeys(truth.values, 0)

    def on_other_sides(numbers: range) -> Iterator[Values]:
        modes = (OtherSide(allowance.device, mode.deciders, seed, number) for number in numbers)
        for values in _that_finish(
            (functools.partial(evaluate_widened, problem, each, shown) for each in modes), setbacks
        ):
            for key in truth.values.keys() & values.keys():
                unsettled[key] = max(unsettled[key], abs(values[key].numel() - truth.values[key].numel()))
                other_integers.get(key, []).append(values[key])
            yield values

    variances = _last_rounding(problem, truth, jitter_width(problem))
    bias = _add_draws(
        problem, variances, truth.values, map(rounded, range(problem.draws)), has_constant=mode.has_constant
    )
    _spare_what_is_zero(problem, variances, truth.values)
    # Where a clamp hides a gradient that is zero anyway, only a draw on its other side shows the rounding.
    gradients = (key for key in variances if key[0] == "gradient" and mode.deciders)
    if hidden := {key: variances[key] for key in gradients if (truth.values[key].abs() < _ZERO_IN_FP64).all()}:
        own_sides = (rounded(number, on_its_own_side=True) for number in range(problem.draws))
        _add_misses(hidden, truth.values, own_sides, 1 / problem.draws)
    kinks = {key: torch.zeros_like(each) for key, each in variances.items() if mode.deciders}
    for numbers in (range(_MOST_KINK_DRAWS // 2), range(_MOST_KINK_DRAWS // 2, _MOST_KINK_DRAWS)):
        if kinks:
            _add_misses(kinks, truth.values, on_other_sides(numbers), 1 / _MOST_KINK_DRAWS)
            kinks = kinks if any((each > variances[key] / 2).any() for key, each in kinks.items()) else {}
    kinks = {key: each.masked_fill_(each <= variances[key], 0) for key, each in kinks.items()}
    dues = _dues(
        truth, variances, {key: each for key, each in kinks.items() if each.any()}, bias, is_pointwise=mode.is_pointwise
    )
    roundoffs = _roundoffs(problem, mode.largest_exponent)
    disturbed = _disturbed(problem, truth.values, shown, roundoffs, setbacks, has_marks=False)
    ties = {
        key: mode.selections.ties_in(truth.values[key], mode.deciders, each) for key, each in other_integers.items()
    }
    return {
        key: replace(
            due,
            largest_step=mode.largest_step,
            disturbed=disturbed.get(key),
            ties=ties.get(key),
            unsettled=unsettled[key],
            setbacks=(*setbacks,),
        )
        for key, due in dues.items()
    }


def _spare_what_is_zero(problem: Problem, variances: Values, truth: Values) -> None:
    """Of a gradient that is zero by construction, only fp32's error is left. Rounded terms may cancel without any."""
    sizes = {
        key: each.norm().item() / math.sqrt(each.numel() or 1) for key, each in truth.items() if key[0] == "gradient"
    }
    largest = max(filter(math.isfinite, sizes.values()), default=0)
    # Large partial sums make that error as large as they like.
    share = 1 if problem.profile.upstream_swings else max(each.eps for each in problem.allowance.working) / 2
    for key, size in sizes.items():
        if size < _NOTHING * largest and size**2 < 2 * variances[key].mean():
            variances[key].add_((share * largest) ** 2)


def widened_truth(
    problem: Problem, before: Callable[[str, Tensor], None] | None = None
) -> tuple[Truth, Precision | None, Evaluation]:
    """With the dtypes that the reference is shown: the cell's if it takes them, or else one for all its tensors."""
    inputs, errors = problem.allowance.precision.inputs, []
    as_written = isinstance(problem.op, DerivedOp) or problem.op.floor == "stepwise"
    for shown in (None, Precision(inputs, inputs), Precision()) if as_written else (Precision(),):
        try:
            return (mode := Truth(problem.allowance.device)), shown, evaluate_widened(problem, mode, shown, before)
        except Exception as error:
            errors.append(error)
    try:
        evaluate(problem, torch.float32, Exact())
    except Exception as error:
        raise CannotJudgeError(f"the reference raised {type(error).__name__}: {error}") from error
    first = errors[0]
    raise CannotJudgeError(f"the reference does not run in fp64: {type(first).__name__}: {first}") from first


def _require_fit(problem: Problem, truth: Evaluation, mode: Truth) -> None:
    if mode.ambiguous:
        raise CannotJudgeError("the reference writes several values to one place")
    if mode.largest_exponent > LARGEST_EXPONENT:
        raise CannotJudgeError("its scores are too large for a log-sum-exp in fp32")
    usual = min(each.largest for each in problem.allowance.working) / 4
    for (kind, name), value in truth.values.items():
        if not (value.is_floating_point() and value.numel()):
            continue
        own = FORMATS.get(dtype_name(truth.outlines[name].dtype)) if kind == "output" else None
        largest = own.largest * (1 + own.eps / 4) if own and own in FLOAT8 else usual  # it is scaled to fill that range
        least, most = value.aminmax()
        if least.isnan():
            raise NotFiniteError("the reference gives NaN")
        if (least.isinf() or most.isinf()) and not value.isfinite().any():
            raise NotFiniteError(f"the reference gives {least.item()}")
        # An infinity of the reference's own is a mask, or the logarithm of one.
        if max(-least, most) > largest and (value.nan_to_num(0, 0, 0).abs() > largest).any():
            raise CannotJudgeError("its true results do not fit the dtype")


def _breaks_down(drawn: Tensor | None, truth: Tensor) -> bool:
    if drawn is None or drawn.shape != truth.shape or drawn.sum().isfinite():
        return False
    return bool((truth.isfinite() & ~drawn.isfinite()).any())


def _last_rounding(problem: Problem, truth: Evaluation, roundoffs: float) -> dict[Key, Tensor]:
    """The variance of storing each result, and of fp32's own arithmetic."""
    variances = {}
    for (kind, name), value in truth.values.items():
        # Only for ordinary values does fp32 hold the squares of their errors.
        is_narrow = value.numel() > _HUGE and value.is_floating_point() and 1e-5 < max(map(abs, value.aminmax())) < 1e12
        variance = torch.full(value.shape, _FLUSHED**2, dtype=torch.float32 if is_narrow else torch.float64)
        variances[kind, name] = variance
        if not value.is_floating_point():
            continue
        own = FORMATS.get(dtype_name(truth.outlines[name].dtype), FP32) if kind == "output" else FP32
        formats = {*problem.allowance.working, *[own] * (own.digits < FP32.digits)}
        roundings = 1 if value.dim() else 3  # a mean rounds its sum, its count and their quotient
        for part, total in chunks(value, variance):
            finite = part.nan_to_num(0, 0, 0)
            spacing = functools.reduce(torch.maximum, (each.spacing(finite) for each in formats))
            total.addcmul_(spacing, spacing, value=roundings / 12).addcmul_(
                finite, finite, value=jitter_variance(roundoffs)
            )
    return variances


def _add_draws(
    problem: Problem, variances: Values, truth: Values, draws: Iterable[Values], *, has_constant: bool
) -> dict[Key, float]:
    """Add their misses, and return the bias that each tensor may have. That is judged on ordinary values, in half."""
    coarsest = min(problem.allowance.working, key=lambda each: each.digits)
    is_judged = problem.profile.rerun and coarsest != FP32 and not problem.allowance.precision.products
    samples: dict[Key, list[Tensor]] = {key: [] for key in truth if is_judged}

    def sampled(draw: Values) -> Values:
        for key, taken in samples.items():
            if key in draw and draw[key].shape == truth[key].shape and (rows := sample(draw[key])) is not None:
                taken.append(rows)
        return draw

    _add_misses(variances, truth, map(sampled, draws), 1 / problem.draws)
    return {
        # Nearly every backward pass has a constant factor.
        key: sound_bias(rows, drawn, coarsest, has_constant=has_constant or key[0] == "gradient")
        for key, drawn in samples.items()
        if (rows := sample(truth[key])) is not None
    }


def _add_misses(variances: Values, truth: Values, draws: Iterable[Values], weight: float) -> None:
    def add(draw: Values) -> None:
        for key in (key for key in variances if key in draw and draw[key].shape == truth[key].shape):
            for drawn, true, total in chunks(draw[key], truth[key], variances[key]):
                miss = drawn.to(torch.float64, copy=True).sub_(true.double()).nan_to_num_(0, 0, 0)
                total.addcmul_(miss, miss, value=weight)

    for draw in draws:
        add(draw)
        del draw  # before the next one is made


def _dues(
    truth: Evaluation, variances: Values, kinks: Values, bias: Mapping[Key, float], *, is_pointwise: bool
) -> dict[Key, Due]:
    return {
        key: Due(
            value.double().contiguous(),
            variances[key],
            None,
            kinks.get(key),
            truth.outlines.get(key[1]) if key[0] == "output" else None,
            may_cancel=key[0] == "gradient" and not is_pointwise,
            bias=bias.get(key),
            integers=None if value.is_floating_point() else value.long().contiguous(),
        )
        for key, value in truth.values.items()
    }


def chunks(*tensors: Tensor, size: int = _CHUNK) -> Iterator[tuple[Tensor, ...]]:
    """The same stretch of each in turn, so that what is worked out from them takes little memory."""
    return zip(*(each.reshape(-1).split(size) for each in tensors), strict=True)
