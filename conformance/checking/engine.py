"""Every profile through every check: on one rank of many, or from start to end in the caller's process."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from conformance import memory
from conformance.checking import checks, evidence
from conformance.checking.checks.traits import compare_with_stock
from conformance.checking.fairness import (
    fair_problem,
    outgrows,
    refused_shape,
    require_same_draw,
    require_settled_shapes,
)
from conformance.checking.link import Aside, Link, LocalLink
from conformance.checking.observation import Caller
from conformance.checking.onset import find_onsets
from conformance.checking.remedies import Trouble, blame_tf32, find_workaround
from conformance.checking.sharding import some_group
from conformance.checking.subject import is_module
from conformance.checking.trial import ProfileTrial, Records, RunFailedError
from conformance.checking.variant import Variant
from conformance.checking.verdict import ProfileReport, Terms, decide
from conformance.devices.base import Device
from conformance.oracle.allowance import Allowance
from conformance.oracle.expected import Expected, Oracle
from conformance.oracle.floor import CannotJudgeError
from conformance.oracle.problem import Problem, side
from conformance.results.failure import Failure, Skip
from conformance.results.model import CheckResult, Measurement, ProfileResult, Verdict
from conformance.spec.formats import FP32
from conformance.spec.op import DerivedOp, DerivedProfile, Op, OtherProblem, Profile
from conformance.spec.profiles import Limits, wanted_settings
from conformance.torch_compat import never_falling_back_to_eager
from conformance.torch_state import borrowed_state, pin

_NOT_AT_ITS_SIZE = "the size that the kernel was written for did not run"


@dataclass(frozen=True)
class Task:
    """What a kernel is checked on."""

    op: Op
    terms: Terms = field(default_factory=Terms)
    oracle: Oracle = Expected
    stock: Any = None  # the kernel that this one stands in for
    surround: Callable[[], None] = lambda: None  # sets what the kernel is to run under
    world_size: int = 1  # the ranks that a sharded op's problem is drawn for

    def problem(self, profile: Profile, device: str, rank: int = 0) -> Problem:
        if isinstance(profile, OtherProblem):
            op = replace(profile.op(), profiles=[Profile(""), profile])
            return replace(self, op=op).problem(DerivedProfile(profile.name, finds=profile.finds), device)
        fitted = self.terms.limits.fit(self.op, profile)
        if self.op.shards:
            fitted.settings["world_size"] = self.world_size
        if self.terms.reruns_once:
            fitted.rerun = profile.name == self.terms.limits.profiles_of(self.op)[0].name
        problem = Problem.draw(
            self.op, fitted, self.terms.precision, device, self.terms.seed, rank * self.op.differs_by_rank(fitted)
        )
        return replace(problem, backward=self.terms.limits.backward)

    def problem_behind(self, failure: Failure, device: str) -> Problem:
        named = (
            each for each in self.op.profiles if each.name == failure.profile and not isinstance(each, OtherProblem)
        )
        return self.problem(next(named, self.op.profiles[0]), device)


def check_kernel(kernel: Any, task: Task, device: Device, *, advise: bool = True) -> Verdict:
    """Judge a live kernel in this process, and leave torch's state and the generators as they were."""

    def attempt(terms: Terms) -> Verdict:
        return decide(list(check_profiles(kernel, replace(task, terms=terms), device, LocalLink())), terms)

    with borrowed_state([device.activate()]):
        verdict = attempt(task.terms)
        verdict.grade({each.name: task.op.severity_of(each) for each in task.op.profiles})
        if verdict.failing and advise:
            trouble = trouble_of(kernel, task, device.kind, verdict)
            blame_tf32(verdict, task.terms, attempt)
            verdict.workaround = find_workaround(trouble, verdict, task.terms, attempt)
            find_onsets(verdict, task.terms, attempt)
    return verdict


def trouble_of(kernel: Any, task: Task, device: str, verdict: Verdict) -> Trouble:
    problem, precision = task.problem_behind(verdict.failure_to_show()[1], device), task.terms.precision
    return Trouble(
        failed={name for name, _ in verdict.failures()},
        device=device,
        autocast=precision.autocast is not None,
        half=precision.inputs.name != "fp32" or precision.mixed,
        mixed=precision.mixed,
        is_module=is_module(kernel, task.op),
        may_be_module=task.op.build_module is not None,
        is_optimizer=task.op.is_optimizer,
        is_loss=task.op.dtypes.loss,
        has_parameters=bool(problem.named("parameter")),
        has_buffers=bool(problem.named("buffer")),
        takes_only_indices=not any(problem.tensors[n].is_floating_point() for n in problem.named("input", "constant")),
    )


def check_profiles(kernel: Any, task: Task, device: Device, link: Link) -> Iterator[ProfileReport]:
    """One rank's part. With a remedy, it stops at the first failure."""
    op, terms = task.op, task.terms
    together, first_ran = Caller(kernel, device, link, terms.remedy, task.surround), False
    resolutions: list[evidence.Resolutions] = []
    may_refuse_all = isinstance(op, DerivedOp) and op.is_shrunk
    draw = functools.partial(task.problem, device=device.kind, rank=device.rank)
    pin()
    profiles = sorted(terms.limits.profiles_of(op), key=lambda profile: profile.name != terms.first_profile)
    if terms.only_profiles:
        profiles = [profile for profile in profiles if profile.name in terms.only_profiles]
    if Allowance(terms.precision, op.dtypes, device.kind).working == (FP32,):
        # Partial sums that cancel cost any order of summation in fp32 more than the floor allows.
        profiles = [profile for profile in profiles if not profile.upstream_swings] or profiles

    def check(profile: Profile, caller: Caller) -> ProfileReport:
        nonlocal first_ran
        link.enter(None, profile=profile.name)
        device.take_fallbacks()
        report = functools.partial(ProfileReport, profile.name, device.rank)
        if outgrows(op, profile, terms.limits):
            return report(skips=[Skip(kind="profile", name=profile.name, reason="it is huge at the supported sizes")])
        try:
            if isinstance(profile, OtherProblem) and link.world_size > 1:
                raise CannotJudgeError("it runs only at world size 1")
            trial = ProfileTrial(
                caller, *fair_problem(profile, draw, task.oracle, caller.link), task.oracle, terms.limits
            )
            require_same_draw(trial)
            require_settled_shapes(trial)
        except CannotJudgeError as error:
            if isinstance(profile, DerivedProfile):
                reason = f"{_NOT_AT_ITS_SIZE}: {error}" if isinstance(profile, OtherProblem) else str(error)
                return report(skips=[Skip(kind="profile", name=profile.name, reason=reason)])
            return report(obstacle=f'on "{profile.name}", {error}')
        if (first_ran or may_refuse_all) and (refusal := refused_shape(trial)):
            return report(skips=[Skip(kind="profile", name=profile.name, refusal=refusal)], raised=True)
        if profile is profiles[0]:
            first_ran = all(trial.gather(bool(trial.first.outputs)))
        found = _report(trial, task, _run_checks(trial, terms), profile, is_first=profile is profiles[0])
        # Other profiles can make up for an example on which a decoy passes.
        known = evidence.combined(resolutions)
        if not terms.remedy and trial.first.complete and (not known or math.inf in known.values()):
            resolutions.append(_resolutions(trial))
            found = replace(found, resolutions=resolutions[-1])
        return found

    with some_group(device) if op.shards else contextlib.nullcontext(), never_falling_back_to_eager():
        for profile in profiles:
            caller, ends = together if op.is_light(terms.limits.fit(op, profile)) else _alone(together, terms), False
            if caller:
                with (
                    memory.alone()
                    if isinstance(profile, OtherProblem) and link.world_size == 1
                    else contextlib.nullcontext()
                ):
                    report = check(profile, caller)
                yield report
                ends = bool(report.obstacle or (terms.remedy and _any_failed(report.checks)))
            # Where the last rank ran the first profile alone, only it knows whether that ran.
            ends, first_ran = map(any, zip(*link.gather((ends, first_ran)), strict=True))
            if ends:
                return


def _resolutions(trial: ProfileTrial) -> evidence.Resolutions:
    """Gradients that underflow are judged under a loss scale."""
    found = trial.first_due.resolutions()
    return {
        key: each for key, each in found.items() if not (key[0] == "gradient" and trial.underflows and each == math.inf)
    }


def _gaps(trial: ProfileTrial, limits: Limits) -> Iterator[str]:
    op, void = trial.problem.op, trial.due.summary.void if trial.due and trial.profile.rerun else ()
    for kind, name in void:
        label = name if kind == "output" else f"{name}.grad"
        yield f'on "{trial.profile.name}", the reference\'s {label} has no finite element, so a wrong one would pass'
    for check, reason in op.gaps.items() if isinstance(op, DerivedOp) else ():
        if check not in limits.skip_checks and (limits.backward or check != "backward"):
            yield reason


def _alone(caller: Caller, terms: Terms) -> Caller | None:
    """For work that needs no other rank. None on a rank that leaves it to the last one."""
    if not terms.works_alone or caller.link.world_size == 1:
        return caller
    return replace(caller, link=Aside(caller.link)) if caller.device.rank == caller.link.world_size - 1 else None


def _run_checks(trial: ProfileTrial, terms: Terms) -> dict[str, CheckResult]:
    together, results = trial.caller, dict[str, CheckResult]()
    idle = set(checks.ENGINES) - set(terms.engines if together.link.world_size > 1 else ())
    idle |= checks.PROMISED.keys() - {*terms.limits.promises, *trial.problem.op.checks}
    if terms.only_checks:
        idle |= checks.for_op(trial.problem.op).keys() - {"runs", *terms.only_checks}
    if trial.problem.op.shards:  # its ranks share out the tensors, and not the batch
        idle |= {"ranks", "other_batches", "batch_invariant", "past_int32", *checks.ENGINES}
    for name, check in checks.for_op(trial.problem.op).items():
        caller = together if check.on_every_rank else _alone(together, terms)
        if name in terms.limits.skip_checks or name in idle or caller is None:
            continue
        trial.check, trial.caller = name, caller
        if check.applies(trial) and (records := _run_check(check, trial)) is not None:
            results[name] = _check_result(records)
        trial.caller = together
        if terms.remedy and name == "backward" and any(trial.gather(_any_failed(results))):
            break
    return results


def _report(
    trial: ProfileTrial, task: Task, results: dict[str, CheckResult], wanted: Profile, *, is_first: bool
) -> ProfileReport:
    op, device, stopped, settings = trial.problem.op, trial.caller.device, trial.first.stopped, trial.profile.settings
    fallbacks, failed = device.take_fallbacks(), _any_failed(results)
    observed = {trait: not failures for trait, failures in trial.differences.items()}
    # A sharded op's stock kernel needs every rank, and DTensor takes seconds to refuse a device.
    if is_first and device.rank == 0 and not op.shards and task.stock is not None and not task.terms.remedy:
        only_stock = compare_with_stock(trial, task.stock)
        observed |= {} if only_stock is None else {"only_stock": only_stock}
    notes = [f"ranks on {device.seat.machines} machines"] * (device.seat.machines > 1) + device.notes()
    if products := task.terms.precision.products:
        notes.append(f"the floor counts products in {products}")
    if chosen := os.environ.get("TRITON_F32_DEFAULT"):
        notes.append(
            f"TRITON_F32_DEFAULT is {chosen}, so Triton's dot may have another precision where that is not set"
        )
    if task.terms.works_alone and trial.caller.link.world_size > 1:
        notes.append("the last rank alone ran the heavy profiles, and the checks that need no other rank")
    skips = [*_given_up(wanted_settings(op, wanted), trial.profile, [*op.sizes, *op.options]), *trial.skips]
    if not task.terms.limits.backward:
        skips.append(Skip(kind="check", name="backward", reason="the kernel is declared forward-only"))
    elif not trial.true_gradients and is_first:
        notes.append("nothing has a gradient, so only the forward pass is judged")
    if isinstance(op, DerivedOp) and is_first:
        skips += [Skip(kind="profile", name=name, reason=reason) for name, reason in op.dropped.items()]
        notes += op.notes
    return ProfileReport(
        profile=wanted.name,
        rank=device.rank,
        result=ProfileResult(sizes={name: settings[name] for name in op.sizes}, dtypes=trial.dtypes),
        checks=results,
        skips=skips,
        notes=[*notes, *trial.notes],
        fallbacks=fallbacks,
        raised=stopped is not None or trial.raised_later,
        refusal=stopped.failure.raised if stopped and stopped.in_forward and stopped.may_refuse_dtypes else None,
        uses_b=any(side(operand) == "B" for operand in trial.problem.operands.values()),
        has_gradients=bool(trial.true_gradients),
        aims=(wanted.finds, wanted.finds_in_backward),
        observed=observed,
        gaps=list(_gaps(trial, task.terms.limits)),
        leads=op.leads if isinstance(op, DerivedOp) and failed else {},
        outside_domain=[_outside_domain(trial, each) for result in results.values() for each in result.failures],
        options={name: settings[name] for name in op.options if isinstance(settings[name], str | int | float | None)},
    )


def _outside_domain(trial: ProfileTrial, failure: Failure) -> Mapping[str, str]:
    op, problem = trial.problem.op, Variant.from_code(failure.variant).pose(trial.problem)
    return op.outside_domain(problem.tensors) if isinstance(op, DerivedOp) else {}


def _given_up(wanted: Mapping[str, Any], fitted: Profile, limited: Iterable[str]) -> Iterator[Skip]:
    for name in limited:
        if (used := fitted.settings[name]) is not wanted[name] and used != wanted[name]:
            yield Skip(kind="setting", name=name, wanted=str(wanted[name]), used=str(used))


def _any_failed(results: Mapping[str, CheckResult]) -> bool:
    return any(result.failures for result in results.values())


def _run_check(check: checks.Check, trial: ProfileTrial) -> Records | None:
    try:
        return check.judge(trial)
    except RunFailedError as error:
        # With no breakdown, it was another rank that failed, and that rank reports it.
        return [*error.seen.breakdowns] or None


def _check_result(records: Records) -> CheckResult:
    failures = [record for record in records if isinstance(record, Failure)]
    measurements = [record for record in records if isinstance(record, Measurement)]
    return CheckResult(status="fail" if failures else "pass", failures=failures, measurements=measurements)
