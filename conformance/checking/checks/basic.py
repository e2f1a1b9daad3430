"""The checks on the first run: it finishes, with the right dtypes and values, and spoils nothing."""

import re

from conformance.checking.observation import Observation
from conformance.checking.trial import ProfileTrial, Records
from conformance.checking.variant import Variant
from conformance.oracle.compare import Error
from conformance.oracle.quantisers import codes_and_scales
from conformance.oracle.reference import Key
from conformance.results.failure import Failure
from conformance.spec.formats import FP32, dtype_name

_SMALL_RESULTS = "small results flushed or cut off, a formula that cancels in half precision, or an element left out"
_WRITTEN = "under these options the reference writes to it; if that is not meant, have it work on a clone"
_BIAS = "truncation in the place of rounding, or a constant that is slightly off"
_TIES = ", or tied elements that each get the whole gradient"


def runs(trial: ProfileTrial) -> Records:
    return [trial.first.stopped.failure] if trial.first.stopped else []


def dtype(trial: ProfileTrial) -> Records | None:
    return wrong_dtypes(trial, trial.first, Variant()) if trial.first.outputs else None


def forward(trial: ProfileTrial) -> Records | None:
    return [*trial.first.misshapen] or _values(trial, "output")


def backward(trial: ProfileTrial) -> Records | None:
    return _values(trial, "gradient")


def inputs_untouched(trial: ProfileTrial) -> Records:
    likely = f"it works in place; if that is meant, {trial.problem.op.to_allow_writes}"
    return [
        trial.failure(
            "overwritten", variant, tensor=name, phase=phase, likely=likely.format(name=_as_an_argument(name, trial))
        )
        for name, (phase, variant) in trial.overwrites.items()
    ]


def _as_an_argument(name: str, trial: ProfileTrial) -> str | int:
    """An upstream gradient goes by its own name."""
    if position := re.match(r"args\[(\d+)\]", name):
        return int(position[1])
    return re.split(r"[.[]", name)[0] if name in trial.problem.operands else name


def wrong_dtypes(trial: ProfileTrial, seen: Observation, variant: Variant) -> Records:
    records: Records = []
    codes, scales = codes_and_scales(trial.outlines)
    for name, output in seen.outputs.items():
        allowed = trial.problem.output_dtypes(name, trial.outlines[name].dtype)
        if name in (codes, *scales) and not trial.problem.op.dtypes_follow_reference:
            allowed = {trial.outlines[name].dtype}
        if trial.problem.op.dtypes_follow_reference and _is_a_statistic(name, trial):
            allowed = allowed | {FP32.dtype}
        if output.dtype not in allowed:
            expected = " or ".join(sorted(map(dtype_name, allowed)))
            records.append(
                trial.failure("wrong_dtype", variant, tensor=name, got=dtype_name(output.dtype), due=expected)
            )
    results = {n: t.dtype for n, t in seen.outputs.items() if t.is_floating_point() and n not in trial.problem.writable}
    may_differ = trial.problem.op.dtypes_follow_reference or trial.problem.allowance.may_upcast or codes
    if not records and len(set(results.values())) > 1 and not may_differ:
        listing = ", ".join(f"{name} is {dtype_name(each)}" for name, each in results.items())
        records.append(trial.failure("dtypes_disagree", variant, got=listing))
    return records


def _is_a_statistic(name: str, trial: ProfileTrial) -> bool:
    """Such as a scale or a log-sum-exp beside the main result, which kernels keep in fp32."""
    own, first = trial.outlines[name], next(iter(trial.outlines.values()))
    is_smaller = len(own.shape) < len(first.shape) or own.shape[-1:] == (1,)
    return own is not first and is_smaller and own.dtype.is_floating_point and name not in trial.problem.writable


def wrong_tensor(
    trial: ProfileTrial, seen: Observation, key: Key, error: Error, variant: Variant, likely: str | None
) -> Failure:
    if key[0] == "gradient" and key[1] not in seen.gradients:
        return trial.failure("no_gradient", variant, tensor=key[1], phase="backward", bound=error.bound, likely=likely)
    return trial.wrong_values(key, error, variant, likely=likely)


def _values(trial: ProfileTrial, wanted: str) -> Records | None:
    records: Records = []
    errors = {key: error for key, error in trial.first_errors.items() if key[0] == wanted}
    for key, error in errors.items():
        if not error.is_screened:
            records.append(trial.measurement(key[1], error))
        if error.budget_used > trial.profile.times_budget:
            records.append(wrong_tensor(trial, trial.first, key, error, Variant(), _likely(trial, key, error)))
    return records if errors else None


def _likely(trial: ProfileTrial, key: Key, error: Error) -> str | None:
    if key[0] == "gradient" and (detached := _detached(trial)):
        return detached
    if key[0] == "gradient" and key[1] not in trial.first.gradients:
        return None
    if key[0] == "output" and key[1] in trial.problem.operands and key[1] not in trial.problem.writable:
        return _WRITTEN
    if error.finer:
        return _SMALL_RESULTS if error.bound.part == "element" else _BIAS + _TIES * (key[0] == "gradient")
    outputs_are_right = all(each.budget_used <= 1 for at, each in trial.first_errors.items() if at[0] == "output")
    return (outputs_are_right and trial.profile.finds_in_backward) or trial.profile.finds or None


def _detached(trial: ProfileTrial) -> str | None:
    if not (names := trial.first.detached):
        return None
    if not trial.has_backward:
        return 'it has no backward; if that is meant, pass skip=["backward"] (in a matrix, supports: {backward: false})'
    return f"{', '.join(names)} is cut off from autograd; if that is meant, detach it in the reference too"
