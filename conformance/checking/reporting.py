"""What one rank says of one profile."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from conformance.checking import sampling
from conformance.checking.checks.traits import compare_with_stock
from conformance.checking.task import Task
from conformance.checking.trial import ProfileTrial
from conformance.checking.variant import Variant
from conformance.checking.verdict import ProfileReport
from conformance.oracle.problem import side
from conformance.results.failure import Failure, Skip
from conformance.results.model import CheckResult, ProfileResult
from conformance.spec.op import Profile
from conformance.spec.profiles import Limits, wanted_settings


def report_on(
    trial: ProfileTrial,
    few_rows: ProfileTrial | None,
    task: Task,
    results: dict[str, CheckResult],
    wanted: Profile,
    *,
    is_first: bool,
) -> ProfileReport:
    """`few_rows` is the trial on which the checks of behaviour ran, if that is another."""
    trials = [trial, *filter(None, [few_rows])]
    op, device, stopped, settings = trial.problem.op, trial.caller.device, trial.first.stopped, trial.profile.settings
    fallbacks, failed = device.take_fallbacks(), any(each.failures for each in results.values())
    observed = {trait: not failures for each in reversed(trials) for trait, failures in each.differences.items()}
    # A sharded op's stock kernel needs every rank, and DTensor takes seconds to refuse a device.
    if is_first and device.rank == 0 and not op.shards and task.stock is not None and not task.config.remedy:
        only_stock = compare_with_stock(trials[-1], task.stock)
        observed |= {} if only_stock is None else {"only_stock": only_stock}
    notes = [f"ranks on {device.seat.machines} machines"] * (device.seat.machines > 1) + device.notes()
    if products := task.config.precision.products:
        notes.append(f"the floor counts products in {products}")
    for name in trial.expected.summary.unwidened if trial.expected else ():
        notes.append(f"{name} does not run in fp64, so it ran as it is, and the truth has its rounding")
    if chosen := os.environ.get("TRITON_F32_DEFAULT"):
        notes.append(
            f"TRITON_F32_DEFAULT is {chosen}, so Triton's dot may have another precision where that is not set"
        )
    skips = [
        *_given_up(wanted_settings(op, wanted), trial.profile, [*op.sizes, *op.options]),
        *(skip for each in trials for skip in each.skips),
    ]
    if not task.config.limits.backward:
        skips.append(Skip(kind="check", name="backward", reason="the kernel is declared forward-only"))
    elif not trial.true_gradients and is_first:
        notes.append("nothing has a gradient, so only the forward pass is judged")
    if is_first:
        skips += [Skip(kind="profile", name=name, reason=reason) for name, reason in op.dropped.items()]
        notes += op.notes
    dtypes = trials[-1].dtypes.model_copy(update={"gradients": trials[-1].dtypes.gradients | trial.dtypes.gradients})
    if few_rows:
        part = " and ".join(f"{name} {settings[name]:,} → {few_rows.profile.settings[name]:,}" for name in op.few_rows)
        notes.append(f"the checks that call the kernel again ran on a part of the example: {part}")
    return ProfileReport(
        profile=wanted.name,
        rank=device.rank,
        result=ProfileResult(sizes={name: settings[name] for name in op.sizes}, dtypes=dtypes),
        checks=results,
        skips=skips,
        notes=[*notes, *(note for each in trials for note in each.notes)],
        fallbacks=fallbacks,
        raised=stopped is not None or any(each.raised_later for each in trials),
        refusal=stopped.failure.raised if stopped and stopped.in_forward and stopped.may_refuse_dtypes else None,
        uses_b=any(side(operand) == "B" for operand in trial.problem.operands.values()),
        has_gradients=bool(trial.true_gradients),
        cost=sampling.COST if trial.has_own_draws else 1,
        aims=(wanted.finds, wanted.finds_in_backward),
        observed=observed,
        gaps=list(_gaps(trial, task.config.limits)),
        leads=_leads(trial, is_first=is_first) if failed else {},
        outside_domain=[_outside_domain(trial, each) for result in results.values() for each in result.failures],
        options={name: settings[name] for name in op.options if isinstance(settings[name], str | int | float | None)},
    )


def _leads(trial: ProfileTrial, *, is_first: bool) -> dict[str, str]:
    leads = {topic: text for topic, text in trial.problem.op.leads.items() if is_first or topic != "example"}
    if (launches := trial.first.launches).chosen:
        leads["autotune"] = f"where no other configuration is named, it ran {launches}"
    return leads


def _outside_domain(trial: ProfileTrial, failure: Failure) -> Mapping[str, str]:
    op, problem = trial.problem.op, Variant.from_code(failure.variant).pose(trial.problem)
    return op.outside_domain(problem.tensors)


def _given_up(wanted: Mapping[str, Any], fitted: Profile, limited: Iterable[str]) -> Iterator[Skip]:
    for name in limited:
        if (used := fitted.settings[name]) is not wanted[name] and used != wanted[name]:
            yield Skip(kind="setting", name=name, wanted=str(wanted[name]), used=str(used))


def _gaps(trial: ProfileTrial, limits: Limits) -> Iterator[str]:
    op, void = trial.problem.op, trial.expected.summary.void if trial.expected and trial.profile.rerun else ()
    for kind, name in void:
        label = name if kind == "output" else f"{name}.grad"
        yield f'on "{trial.profile.name}", the reference\'s {label} has no finite element, so a wrong one would pass'
    for check, reason in op.gaps.items():
        if check not in limits.skip_checks and (limits.backward or check != "backward"):
            yield reason
