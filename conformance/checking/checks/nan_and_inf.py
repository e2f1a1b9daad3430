"""NaN and inf get through to the results that depend on them. GradScaler, and whoever hunts a NaN, rely on that."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from conformance.checking.trial import ProfileTrial, Records, RunFailedError
from conformance.checking.variant import Tensors, Variant
from conformance.oracle.problem import Problem
from conformance.oracle.reference import Key
from conformance.oracle.runs import CannotJudgeError, widened_truth
from conformance.oracle.widening import narrow
from conformance.spec import policy
from conformance.spec.budget import WHOLLY_WRONG

_MOST_OPERANDS = 4
_MOST_PARAMETERS = 2
_MOST_OUTPUTS = 3
# Where the element is, as a share of the tensor. The first may be one that nothing depends on, or lie at a kink.
_PLACES = (0.43, 0.08, None)
_NEARLY_INFINITE = 1e10


@dataclass
class Poisoned(Variant):
    name: str
    value: str
    at: int | None  # in the flat tensor, or around a shard of it; None for every element

    def poisoned(self, tensor: Tensor) -> Tensor:
        flat = tensor.flatten().clone()
        flat[slice(None) if self.at is None else self.at % len(flat)] = float(self.value)
        return flat.view(tensor.shape)

    def describe(self) -> str:
        return f"with {self.value} in {'all of ' * (self.at is None)}{self.name}"


@dataclass
class PoisonedOperand(Poisoned):
    def pose(self, problem: Problem) -> Problem:
        return problem.with_values({self.name: self.poisoned(problem.tensors[self.name])})


@dataclass
class PoisonedUpstream(Poisoned):
    root: int

    def backward(self, roots: Sequence[Tensor], upstream: Sequence[Tensor], leaves: Tensors) -> None:
        torch.autograd.backward(roots, [self.poisoned(g) if i == self.root else g for i, g in enumerate(upstream)])


def judge(trial: ProfileTrial) -> Records | None:
    records: Records = []
    for attempts in (every := [each for each in _attempts(trial) if each]):
        run = functools.partial(_results, trial, {})
        with contextlib.suppress(RunFailedError):  # an error does not let it pass unseen
            records += _swallowed(trial, attempts, run) if attempts[0].value != "-inf" else []
            # A rank spoils its own shard of an upstream gradient, so the truth's infinities are other ones.
            is_elsewhere = trial.problem.op.shards and isinstance(attempts[0], PoisonedUpstream)
            records += _flipped(trial, attempts, run) if attempts[0].value != "nan" and not is_elsewhere else []
    return records if every else None


def _attempts(trial: ProfileTrial) -> Iterator[list[Poisoned]]:
    """For one tensor and one value, the places to try in turn."""
    problem, op = trial.problem, trial.problem.op
    names = op.free(problem.operands)
    fed = [name for name in names if name in problem.named("input", "constant")][:_MOST_OPERANDS]
    parameters = [name for name in names if name in problem.named("parameter")][:_MOST_PARAMETERS]
    roots = [name for name, each in trial.outlines.items() if each.has_gradient and name not in trial.first.detached]

    def places(count: int) -> list[int | None]:
        # A random op may drop any one element, and not the same one each time.
        return [None if share is None or op.recover else int(share * count) for share in _PLACES if count]

    # Only activations overflow. A vector beside them is a weight, whose infinity the reference may turn into 0 × inf.
    has_matrices = any(each.dim() > 1 and each.is_floating_point() for each in problem.tensors.values())
    activations = [name for name in fed if problem.tensors[name].dim() > 1 or not has_matrices]
    for value in ("nan", "inf", "-inf"):
        for name in fed + parameters if value == "nan" else activations:
            yield [PoisonedOperand(name, value, at) for at in places(problem.tensors[name].numel())]
        for root, name in enumerate(roots[:_MOST_OUTPUTS]):
            count = trial.outlines[name].shape.numel()
            yield [PoisonedUpstream(f"{name}.grad", value, at, root) for at in places(count)]


def _results(trial: ProfileTrial, known: dict[str, Tensors], variant: Poisoned) -> Tensors:
    if (code := repr(variant)) not in known:
        seen = trial.run_variant(variant)
        known[code] = seen.gradients if isinstance(variant, PoisonedUpstream) else seen.outputs
    return known[code]


def _flipped(trial: ProfileTrial, attempts: Sequence[Poisoned], run: Callable[[Poisoned], Tensors]) -> Records:
    """Where both are infinite, most have the other sign. A few may, where rounding changes a factor's sign."""
    kind = "gradient" if isinstance(attempts[0], PoisonedUpstream) else "output"
    suspects = [name for (each, name), error in trial.first_errors.items() if each == kind and error.budget_used <= 1]
    before = trial.first.gradients if kind == "gradient" else trial.first.outputs
    for variant in attempts[: policy.POISONED_PLACES]:
        got = {n: _infinities(t) * (_infinities(before[n]) == 0) for n, t in run(variant).items() if n in suspects}
        expected = {}
        if any(each.any() for each in got.values()):
            find_out = functools.partial(_true_infinities, trial, variant)
            expected = trial.expected.fact((variant, "signs"), find_out) if trial.expected else find_out()
        suspects = [
            n
            for n in got
            if (kind, n) in expected
            and expected[kind, n].shape == got[n].shape
            and (got[n] * expected[kind, n]).sum() < 0
        ]
        if not any(trial.gather(bool(suspects))):
            return []
    phase = "backward" if kind == "gradient" else "forward"
    return [trial.failure("flipped", attempts[0], tensor=name, phase=phase) for name in suspects]


def _infinities(values: Tensor) -> Tensor:
    """Their signs, and 0 elsewhere."""
    wide = values.float() if values.itemsize < 4 else values
    return wide.isposinf().char() - wide.isneginf().char()


def _true_infinities(trial: ProfileTrial, variant: Poisoned) -> dict[Key, Tensor]:
    return {key: _infinities(each) for key, each in _truth_with(trial, variant, variant.value).items()}


def _swallowed(trial: ProfileTrial, attempts: Sequence[Poisoned], run: Callable[[Poisoned], Tensors]) -> Records:
    """Kernels differ in how far they spread it, so one element that is not finite clears a tensor."""
    kind = "gradient" if any(isinstance(each, PoisonedUpstream) for each in attempts) else "output"
    before = trial.first.gradients if kind == "gradient" else trial.first.outputs
    suspects = [name for name, each in before.items() if each.is_floating_point() and each.double().isfinite().all()]
    suspects = [name for name in suspects if trial.first_errors[kind, name].budget_used < WHOLLY_WRONG]
    has_vanished = attempts[0].value == "nan" and attempts[0].name in trial.problem.named("input", "constant")
    for variant in attempts:
        # A maximum that passes over NaN gives its starting value for a tensor that is all NaN, which clears nothing.
        if has_vanished and variant.at is None and attempts[0].at is not None:
            break
        results = run(variant)
        has_vanished &= all(trial.gather(all(each.float().isfinite().all() for each in results.values())))
        suspects = [name for name in suspects if name in results and results[name].double().isfinite().all()]
        if not any(trial.gather(bool(suspects))):
            return []
    if kind == "output" and attempts[0].value == "inf":
        suspects = _far_from_their_limits(trial, attempts[0], {name: run(attempts[0])[name] for name in suspects})
    shown_by: dict[str, list[Poisoned]] = {name: [] for name in suspects}
    for left, variant in zip(range(len(attempts), 0, -1), attempts, strict=True):
        undecided = [
            (kind, name)
            for name, found in shown_by.items()
            if policy.POISONED_PLACES - left <= len(found) < policy.POISONED_PLACES
        ]
        if not undecided:
            continue
        find_out = functools.partial(_reached, trial, variant, undecided)
        reached = trial.expected.fact((variant, undecided), find_out) if trial.expected else find_out()
        for _, name in reached:
            shown_by[name].append(variant)
    likely = "a maximum, clamp, comparison or saturating cast that turns NaN or inf into a number"
    phase = "backward" if kind == "gradient" else "forward"
    return [
        trial.failure("swallowed", variants[0], tensor=name, phase=phase, likely=likely)
        for name, variants in shown_by.items()
        if len(variants) >= policy.POISONED_PLACES
    ]


def _far_from_their_limits(trial: ProfileTrial, variant: Poisoned, results: Tensors) -> list[str]:
    """A result may settle as the value grows, and then a reference's NaN is only its own inf - inf."""
    find_out = functools.partial(_truth_with, trial, variant, str(_NEARLY_INFINITE))
    limits = trial.expected.fact((variant, "limits"), find_out) if trial.expected else find_out()

    def is_near(got: Tensor, limit: Tensor | None) -> bool:
        if limit is None or limit.shape != got.shape or not (size := limit.abs().max()) < _NEARLY_INFINITE**0.5:
            return False
        return bool((got.to(limit) - limit).abs().max() <= policy.NEAR_ITS_LIMIT * size)

    return [name for name, got in results.items() if not is_near(got, limits.get(("output", name)))]


def _reached(trial: ProfileTrial, variant: Poisoned, keys: Sequence[Key]) -> list[Key]:
    """Those in which the reference is not finite at an element that a finite value there changes too.

    It may spread further, as in 0 × NaN for a masked element, and no kernel need follow it there.
    """
    results_with = functools.partial(_truth_with, trial, variant)
    spoilt = results_with(variant.value)
    keys = [key for key in keys if key in spoilt and not spoilt[key].isfinite().all()]
    plain, found = results_with(None) if keys else {}, list[Key]()
    for value in ("7.5", "-7.5"):  # a minimum takes no notice of the one, nor a maximum of the other
        moved = results_with(value) if len(found) < len(keys) else {}
        for key in (key for key in keys if key in moved and moved[key].shape == spoilt[key].shape == plain[key].shape):
            is_reached = (~spoilt[key].isfinite() & ~moved[key].isclose(plain[key], 1e-6, 1e-9)).any()
            found += [key] * bool(is_reached and key not in found)
    return found


def _truth_with(trial: ProfileTrial, variant: Poisoned, value: str | None) -> dict[Key, Tensor]:
    problem = replace(trial.problem, backward=isinstance(variant, PoisonedUpstream))
    if problem.op.recover:
        problem = problem.with_values(problem.op.recover(problem.profile, trial.first))

    def poison(name: str, tensor: Tensor) -> None:
        if name == variant.name and value:
            narrow(tensor).copy_(replace(variant, value=value).poisoned(narrow(tensor)))

    try:
        return widened_truth(problem, poison)[2].values
    except CannotJudgeError as error:
        trial.leave_out(variant, error)
        return {}
