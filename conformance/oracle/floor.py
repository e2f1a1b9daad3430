"""The rounding floor around a reference's results, and the screen below it. docs/method/oracle.md gives the formula."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from conformance.oracle.bias import sample, sound_bias
from conformance.oracle.expected_tensor import ExpectedTensor, LastRounding
from conformance.oracle.marks import Exact, jitter_width
from conformance.oracle.place import pieces, spans
from conformance.oracle.quantisers import codes_and_scales
from conformance.oracle.random_tensors import HUGE
from conformance.oracle.reference import Key, evaluate
from conformance.oracle.rounding import jitter_variance
from conformance.oracle.runs import Runs, Values
from conformance.spec import policy
from conformance.spec.formats import E8M0, FORMATS, FP32, NumberFormat, dtype_name, is_narrow

ExpectedTensors = dict[Key, ExpectedTensor]
_EXACTLY = 1e-3  # what fp32 may leave of terms that cancel, against the largest


def screen_of(runs: Runs) -> ExpectedTensors:
    """It needs only the truth. Each of its limits is at most the floor's, so what passes here passes there."""
    problem, truth, screen = runs.problem, runs.truth, {}
    roundoffs = _roundoffs(runs) if runs.has_marks else jitter_width(problem)
    for (kind, name), value in truth.values.items():
        formats = _stored_in(runs, (kind, name))
        screen[kind, name] = ExpectedTensor(
            value.double().contiguous(),
            LastRounding(formats, 1 if value.dim() else policy.SCALAR_ROUNDINGS, roundoffs),
            outline=truth.outlines[name] if kind == "output" else None,
            may_cancel=kind == "gradient" and not runs.seen.is_pointwise,
            bias=_sound_bias(runs, (kind, name), []),
            is_exact=not formats,
            integers=None if value.is_floating_point() else value.long().contiguous(),
        )
    return screen


def floor_of(runs: Runs, screen: ExpectedTensors) -> ExpectedTensors:
    """The screen, with the misses of the imagined sound kernels added."""
    problem, truth, seen = runs.problem, {key: expected.truth for key, expected in screen.items()}, runs.seen
    variances = {key: _stored(expected) for key, expected in screen.items()}
    samples: dict[Key, list[Tensor]] = {key: [] for key, expected in screen.items() if expected.bias is not None}

    def sampled(draw: Values) -> Values:
        for key, taken in samples.items():
            if key in draw and draw[key].shape == truth[key].shape and (rows := sample(draw[key])) is not None:
                taken.append(rows)
        return draw

    _add_misses(variances, truth, map(sampled, runs.draws()), 1 / problem.draws)
    if not runs.has_marks:
        _spare_what_is_zero(runs, variances, truth)
    sides = _OtherSides(runs, truth)
    kinks, disturbed, fp32 = sides.kinks(variances), _disturbed(runs, truth), _in_fp32(runs)
    return {
        key: replace(
            expected,
            variance=variances[key],
            fp32=fp32.get(key),
            kinks=kinks.get(key),
            flips=sides.flips.get(key),
            keeps_total=key[0] == "gradient" and key in kinks and sides.keep_the_total(key, kinks[key]),
            bias=_sound_bias(runs, key, samples.get(key, [])),
            disturbed=disturbed.get(key),
            ties=seen.selections.ties_in(runs.truth.values[key], seen.deciders, sides.integers.get(key, [])),
            unsettled=sides.unsettled[key],
            setbacks=(*runs.setbacks,),
        )
        for key, expected in screen.items()
    }


class _OtherSides:
    """The results when the decisions at kinks and near ties go the other way."""

    def __init__(self, runs: Runs, truth: Values) -> None:
        self._runs, self._truth = runs, truth
        self.integers: dict[Key, list[Tensor]] = {
            k: [] for k, t in runs.truth.values.items() if not t.is_floating_point()
        }
        self.unsettled = dict.fromkeys(truth, 0)
        self.flips: dict[Key, Tensor] = {}
        self._shifts = dict.fromkeys(truth, 0.0)  # how far each one's total has moved, over all of them

    def kinks(self, variances: Values) -> Values:
        """The variance that they add, where that is above the floor's own."""
        kinks = {key: torch.zeros_like(each) for key, each in variances.items() if self._runs.seen.deciders}
        for first in (0, policy.DRAWS):
            if kinks:
                _add_misses(kinks, self._truth, self._noted(range(first, first + policy.DRAWS)), 0.5 / policy.DRAWS)
                kinks = kinks if any((each > variances[key] / 2).any() for key, each in kinks.items()) else {}
        # Those draws shuffle equal values, and so miss where a threshold cuts them in the truth's own order.
        for values in self._runs.on_other_sides(range(2), keeps_order=True) if self.flips else ():
            for key in self.flips.keys() & values.keys():
                self._note_flips(key, values[key])
        return {key: each for key, each in kinks.items() if each.masked_fill_(each <= variances[key], 0).any()}

    def keep_the_total(self, key: Key, kinks: Tensor) -> bool:
        return self._shifts[key] < _EXACTLY * math.sqrt(kinks.max())

    def _noted(self, numbers: range) -> Iterator[Values]:
        for values in self._runs.on_other_sides(numbers):
            for key in self._truth.keys() & values.keys():
                self.unsettled[key] = max(self.unsettled[key], abs(values[key].numel() - self._truth[key].numel()))
                self.integers.get(key, []).append(values[key])
                drawn, true = values[key].to(self._truth[key].device), self._truth[key]
                if key[0] == "gradient":
                    self._shifts[key] += abs((drawn.sum(dtype=true.dtype) - true.sum()).item())
                elif key not in self.integers:
                    self._note_flips(key, drawn)
            yield values

    def _note_flips(self, key: Key, drawn: Tensor) -> None:
        true = self._truth[key]
        if drawn.shape == true.shape and (flips := drawn.to(true.device).isinf() ^ true.isinf()).any():
            self.flips[key] = flips | self.flips.get(key, False)


def _stored_in(runs: Runs, key: Key) -> Collection[NumberFormat]:
    """The formats to which a result may be rounded at the end. Integers and a quantiser's codes have none."""
    outlines, working = runs.truth.outlines, runs.problem.allowance.working
    if key[0] == "gradient":
        return working
    outline = outlines[key[1]]
    own = FORMATS.get(dtype_name(outline.dtype), FP32)
    is_rounded = is_narrow(outline.dtype) and not runs.has_marks and (runs.seen.rounds_codes or own == E8M0)
    if is_rounded or not outline.dtype.is_floating_point:
        return ()
    if not outline.is_computed and key[1] in codes_and_scales(outlines)[1]:
        return [own]
    return {*working, *[own] * (own.digits < FP32.digits)}


def _stored(expected: ExpectedTensor) -> Tensor:
    # Only for ordinary values does fp32 hold the squares of their errors.
    truth = expected.truth
    is_narrow = truth.numel() > HUGE and expected.integers is None and 1e-5 < max(map(abs, truth.aminmax())) < 1e12
    variance = torch.empty_like(truth, dtype=torch.float32 if is_narrow else torch.float64)
    for span in spans(truth):
        variance.view(-1)[span] = expected.variance_in(span)
    return variance


def _roundoffs(runs: Runs) -> float:
    """By how many of fp32's two sound kernels may differ."""
    return max(jitter_width(runs.problem), policy.FP32_FUNCTION_ERROR * runs.seen.largest_exponent)


def _sound_bias(runs: Runs, key: Key, drawn: Iterable[Tensor]) -> tuple[float, float] | None:
    """None where bias is not judged. It is on ordinary values, in half precision or with narrow products."""
    allowance = runs.problem.allowance
    coarsest = min(allowance.working, key=lambda each: each.digits)
    is_judged = (
        runs.problem.profile.rerun and (coarsest != FP32 or allowance.precision.products) and _stored_in(runs, key)
    )
    if not is_judged or (rows := sample(runs.truth.values[key])) is None:
        return None
    # Nearly every backward pass has a constant factor, and a quantised weight's scales may be nearly constant.
    has_constant = runs.seen.has_constant or key[0] == "gradient" or bool(runs.problem.op.unshared)
    return sound_bias(rows, drawn, coarsest, has_constant=has_constant, only_shrinks=bool(allowance.precision.products))


def _in_fp32(runs: Runs) -> Values:
    """Beside an error of half precision, it makes no difference which reference that is measured from."""
    is_huge = any(each.numel() > HUGE for each in runs.truth.values.values())
    if is_huge or not runs.has_marks or runs.problem.allowance.working != (FP32,):
        return {}
    return evaluate(runs.problem, torch.float32, Exact()).values


def _disturbed(runs: Runs, truth: Values) -> Values:
    if not runs.problem.per_element:
        return {}
    # Another formula may be off by fp32's own error in the terms that cancel.
    spread = {
        key: each.nan_to_num(0, 0, 0).square().mean().expand(each.shape) * jitter_variance(_roundoffs(runs))
        for key, each in truth.items()
    }
    _add_misses(spread, truth, runs.disturbed(2 * policy.DRAWS), 0.5 / policy.DRAWS)
    return spread


def _spare_what_is_zero(runs: Runs, variances: Values, truth: Values) -> None:
    """Of a gradient that is zero by construction, only fp32's error is left. Rounded terms may cancel without any."""
    problem = runs.problem
    sizes = {key: t.norm().item() / math.sqrt(t.numel() or 1) for key, t in truth.items() if key[0] == "gradient"}
    largest = max(filter(math.isfinite, sizes.values()), default=0)
    # Large partial sums make that error as large as they like.
    share = 1 if problem.profile.upstream_swings else max(each.eps for each in problem.allowance.working) / 2
    for key, size in sizes.items():
        if size < policy.ZERO_GRADIENT * largest and size**2 < 2 * variances[key].mean():
            variances[key].add_((share * largest) ** 2)
    # Where a clamp hides a gradient that is zero anyway, only a draw on its other side shows the rounding.
    if hidden := {key: variances[key] for key, size in sizes.items() if runs.seen.deciders and size < 1e-14}:
        own_sides = (runs.rounded(number, on_its_own_side=True) for number in range(problem.draws))
        _add_misses(hidden, truth, own_sides, 1 / problem.draws)


def _add_misses(variances: Values, truth: Values, draws: Iterable[Values], weight: float) -> None:
    def add(draw: Values) -> None:
        for key in (key for key in variances if key in draw and draw[key].shape == truth[key].shape):
            for true, drawn, total in pieces(truth[key], draw[key], variances[key]):
                miss = drawn.to(true.device, torch.float64, copy=True).sub_(true).nan_to_num_(0, 0, 0)
                total.addcmul_(miss, miss, value=weight)

    for draw in draws:
        add(draw)
        del draw  # before the next one is made
