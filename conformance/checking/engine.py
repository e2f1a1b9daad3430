"""Every profile through every check: on one rank of many, or from start to end in the caller's process."""

import contextlib
import copy
import functools
import gc
import math
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from conformance import memory
from conformance.checking import checks, evidence, sampling
from conformance.checking.advice import advise_on
from conformance.checking.checks import in_bounds
from conformance.checking.fairness import (
    fair_problem,
    is_too_long,
    outgrows,
    refused_shape,
    require_an_overflow_of_its_own,
    require_settled_shapes,
    require_what_is_not_owed,
)
from conformance.checking.link import Link, LocalLink
from conformance.checking.margins import Margins
from conformance.checking.observation import Caller, DeviceLostError
from conformance.checking.pilot import require_affordable
from conformance.checking.remedies import Symptoms
from conformance.checking.reporting import report_on
from conformance.checking.search.branches import Branches
from conformance.checking.search.searching import profiles_named, search_after
from conformance.checking.sharding import some_group
from conformance.checking.task import Task
from conformance.checking.trial import ProfileTrial, RunFailedError
from conformance.checking.triton_kernels import TooManyProgramsError, most_programs
from conformance.checking.variant import Variant
from conformance.checking.verdict import CheckConfig, ProfileReport, decide, is_failure
from conformance.devices.base import Device
from conformance.oracle.allowance import Allowance
from conformance.oracle.expected import Expected
from conformance.oracle.place import NeedsHostError, Place, holds_fp64
from conformance.oracle.problem import Problem
from conformance.oracle.reference import Key
from conformance.oracle.runs import CannotJudgeError
from conformance.results.failure import Failure, Skip
from conformance.results.model import CheckResult, Measurement, Verdict
from conformance.spec.formats import FP32
from conformance.spec.op import OtherProblem, Profile, SearchedProfile
from conformance.spec.space import SEARCH, is_searched
from conformance.torch_compat import never_falling_back_to_eager
from conformance.torch_state import borrowed_state, pin

_NOT_AT_ITS_SIZE = "the size that the kernel was written for did not run"


def check_kernel(kernel: Any, task: Task, device: Device, *, advise: bool = True, link: Link | None = None) -> Verdict:
    """Judge a live kernel in this process, and leave torch's state and the generators as they were."""

    def attempt(config: CheckConfig) -> Verdict:
        reports: list[ProfileReport] = []
        try:
            reports += check_profiles(kernel, replace(task, config=config), device, link or LocalLink())
        except DeviceLostError as error:
            return decide(reports, config, ("crash", error.in_this_process()))
        return decide(reports, config)

    with borrowed_state([device.activate()]):
        verdict = attempt(task.config)
        verdict.grade({each.name: task.op.severity_of(each) for each in task.op.profiles})
        if verdict.status == "fail" and advise:
            advise_on(verdict, symptoms_of(kernel, task, device.kind, verdict), task.config, attempt)
    return verdict


def is_interpreted(kernel: Any, task: Task, device: Device) -> bool:
    """Whether it runs under Triton's interpreter."""
    if "triton.runtime.interpreter" not in sys.modules:
        return False
    caller = Caller(kernel, device, LocalLink(), surround=task.surround, most_programs=0)
    try:
        caller.observe(task.problem(task.op.profiles[0], device.kind), {}, Variant())
    except TooManyProgramsError:
        return True
    return False


def input_behind(failure: Failure, kernel: Any, task: Task, device: Device) -> tuple[Problem, Variant]:
    """The plainest input on which it was seen, and how the kernel was called on that."""
    examiner = _Examiner(task, Caller(kernel, device, LocalLink()))
    shrunk = profiles_named([failure.input] if failure.input else [], task, device.kind, examiner.place)
    (profile,) = shrunk or [each for each in task.op.profiles if each.name == failure.profile] or task.op.profiles[:1]
    variant = Variant.from_code(failure.variant)
    try:
        return variant.pose(examiner.fair(profile, examiner.place)[0]), variant
    except (NeedsHostError, torch.OutOfMemoryError):
        return variant.pose(examiner.fair(profile, Place())[0]), variant


def failure_on_its_input(kernel: Any, task: Task, device: Device, failure: Failure) -> Failure:
    """That of a named profile has other figures on the input that it was shrunk to."""
    if failure.input in (None, failure.profile):
        return failure
    inputs = (str(failure.input),)
    config = replace(task.config, found=inputs, only_profiles=inputs, searches=False)
    again = [each for _, each in check_kernel(kernel, replace(task, config=config), device, advise=False).failures()]
    return min(again, key=lambda each: (each.label, each.kind) != (failure.label, failure.kind), default=failure)


def symptoms_of(kernel: Any, task: Task, device: str, verdict: Verdict) -> Symptoms:
    problem, precision = task.problem_behind(verdict.failure_to_show()[1], device), task.config.precision
    return Symptoms(
        failed={name for name, _ in verdict.failures()},
        device=device,
        autocast=precision.autocast is not None,
        half=precision.inputs.name != "fp32" or precision.mixed,
        mixed=precision.mixed,
        is_module=task.op.is_module(kernel),
        may_be_module=task.op.build_module is not None,
        is_optimizer=task.op.is_optimizer,
        is_loss=task.op.dtypes.loss,
        has_parameters=bool(problem.named("parameter")),
        has_buffers=bool(problem.named("buffer")),
        takes_only_indices=not any(problem.tensors[n].is_floating_point() for n in problem.named("input", "constant")),
    )


def check_profiles(kernel: Any, task: Task, device: Device, link: Link) -> Iterator[ProfileReport]:
    """One rank's part. With a remedy, it stops at the first failure."""
    op, config = task.op, task.config
    searches = config.searches and not config.only_profiles
    branches = Branches(is_wanted=searches and op.plain is not None)
    caller = Caller(kernel, device, link, config.remedy, task.surround, watched=branches.watched)
    pin()
    examiner = _Examiner(task, caller)
    profiles = [*config.limits.profiles_of(op), *profiles_named(config.found, task, device.kind, examiner.place)]
    if suspects := _suspects(task, profiles[1:], device.kind, examiner.place) if config.stops_at_suspects else []:
        profiles[1:] = [*suspects, *(each for each in profiles[1:] if each not in suspects)]
    profiles.sort(key=lambda profile: profile.name != config.first_profile)
    if config.only_profiles:
        profiles = [profile for profile in profiles if profile.name in config.only_profiles]
    if Allowance(config.precision, op.dtypes, device.kind).working == (FP32,):
        # Partial sums that cancel cost any order of summation in fp32 more than the floor allows.
        profiles = [profile for profile in profiles if not profile.upstream_swings] or profiles
    if config.only_among_ranks:
        heavy = [profile for profile in profiles if not op.is_light(config.limits.fit(op, profile))]
        largest = max(heavy, key=op.volume, default=None)
        profiles = [profile for profile in profiles if profile is largest or profile not in heavy]
    reports = []
    with some_group(device) if op.shards else contextlib.nullcontext(), never_falling_back_to_eager():
        for profile in profiles:
            takes_the_memory = isinstance(profile, OtherProblem) and link.world_size == 1
            with memory.alone() if takes_the_memory else contextlib.nullcontext():
                report = examiner.examine(profile, caller, is_first=profile is profiles[0])
            if isinstance(profile, SearchedProfile) and profile in suspects and report.checks_failed:
                report = replace(report, when=profile.needs)
            reports.append(report)
            yield report
            if any(
                link.gather(bool(report.obstacle or (is_failure(report, config) and config.stops_at(profile.name))))
            ):
                return
        if searches:
            examiner.idle = {name for each in reports for name in each.checks_failed} - checks.OF_THE_PLAIN_CALL.keys()
            examine = functools.partial(examiner.examine, caller=caller, is_first=False)
            yield from search_after(reports, task, device.kind, link.world_size, examiner.place, examine, branches)


def _suspects(task: Task, named: Sequence[Profile], device: str, place: Place) -> list[Profile]:
    """Those that failed last time. The example or the options may have changed since."""
    names = task.config.suspects
    searched = [name for name in names if is_searched(name) and SEARCH not in task.config.limits.skip_profiles]
    with contextlib.suppress(CannotJudgeError):
        found = [each for each in profiles_named(searched, task, device, place) if each.name in searched]
        return [*found, *(each for each in named if each.name in names)]
    return []


class _Examiner:
    """Takes one profile after another through the checks."""

    def __init__(self, task: Task, caller: Caller) -> None:
        self._task, self._device, self._link = task, caller.device, caller.link
        self.first_ran = self._has_own_draws = False
        self._margins = Margins if task.config.has_margins else None
        self._programs = 0  # that Triton's interpreter ran for the first profile
        self.idle: Collection[str] = ()  # the checks that are not to run
        self._noise: Mapping[Key, float] = {}
        self._resolutions: list[evidence.Resolutions] = []
        # Several ranks share their references and their results through the host.
        where, stays = self._device.activate(), task.op.needs_host or self._link.world_size > 1
        self._own_place = None if stays or where.type == "cpu" or not holds_fp64(where) else Place(where)

    @property
    def place(self) -> Place:
        return self._own_place or Place()

    def examine(self, profile: Profile, caller: Caller, *, is_first: bool) -> ProfileReport:
        notes = []
        if self._own_place:
            try:
                return self._examine(profile, caller, self._own_place, is_first=is_first)
            except (NeedsHostError, torch.OutOfMemoryError) as error:
                is_full = isinstance(error.__cause__ or error, torch.OutOfMemoryError)
                cause = "the device was full" if is_full else "the reference needs it"
                notes.append(f"the oracle worked on the CPU for some inputs, since {cause}")
                if is_full and self._task.kept:
                    self._task.kept.give_up()
            gc.collect()
        report = self._examine(profile, caller, Place(cores=self._task.cores), is_first=is_first)
        return replace(report, notes=[*report.notes, *notes]) if report.result else report

    def _examine(self, profile: Profile, caller: Caller, place: Place, *, is_first: bool) -> ProfileReport:
        self._link.enter(None, profile=profile.name)
        self._device.take_fallbacks()
        report = functools.partial(ProfileReport, profile.name, self._device.rank)
        if outgrows(self._task.op, profile, self._task.config.limits):
            return report(skips=[Skip(kind="profile", name=profile.name, reason="it is huge at the supported sizes")])
        if is_too_long(self._task.op, profile, self._task.config.effort):
            return report(skips=[Skip(kind="profile", name=profile.name, reason="the effort is too low for it")])
        caller = replace(caller, margins=self._margins)
        if profile.is_derived and self._programs:
            caller = replace(caller, most_programs=most_programs(self._programs, self._task.config.effort))
        try:
            require_affordable(profile, self._task, caller)
            return self._judge(profile, caller, place, is_first=is_first)
        except CannotJudgeError as error:
            if not profile.is_derived:
                return report(obstacle=f'on "{profile.name}", {error}')
            reason = f"{_NOT_AT_ITS_SIZE}: {error}" if isinstance(profile, OtherProblem) else str(error)
            return report(skips=[Skip(kind="profile", name=profile.name, reason=reason)])

    def _judge(self, profile: Profile, caller: Caller, place: Place, *, is_first: bool) -> ProfileReport:
        task, op, config = self._task, self._task.op, self._task.config
        if isinstance(profile, OtherProblem) and self._link.world_size > 1:
            raise CannotJudgeError("it runs only at world size 1")
        is_large = bool(op.few_rows) and profile.name == op.profiles[0].name
        is_reported = (config.reports_figures and not (profile.is_searched and config.searches)) or (
            is_first and not is_large and not config.remedy
        )
        trial = self._trial(profile, caller, place, is_reported=is_reported)
        if (self.first_ran or op.is_shrunk) and (refusal := refused_shape(trial)):
            skip = Skip(kind="profile", name=profile.name, refusal=refusal)
            return ProfileReport(profile.name, self._device.rank, skips=[skip], raised=True)
        if is_first:
            self._programs = trial.first.launches.programs
            self.first_ran = all(trial.gather(bool(trial.first.outputs)))
        few_rows = self._few_rows(trial) if is_large and trial.first.complete and not trial.has_own_draws else None
        if is_first and self._looks_for_raw_stores(trial) and in_bounds.needs_margins(few_rows or trial):
            self._margins = Margins
            for each in filter(None, (trial, few_rows)):
                each.caller = replace(each.caller, margins=Margins)
        if profile.is_searched:
            require_an_overflow_of_its_own(trial)
        elif profile.name == op.profiles[0].name and (config.searches or config.found):
            self._noise = (few_rows or trial).noise_of_fp32()
        results = _run_checks(trial, few_rows, config, self.idle)
        if trial.refusal:
            skip = Skip(kind="profile", name=profile.name, refusal=trial.refusal)
            return ProfileReport(profile.name, self._device.rank, skips=[skip], raised=True)
        if _any_failed(results) and trial.expected:
            trial.expected.require_floor()  # it may show that the input was unfair
        found = report_on(trial, few_rows, task, results, profile, is_first=is_first)
        # Other profiles can make up for an example on which a decoy passes.
        known = evidence.combined(self._resolutions)
        if (
            config.remedy
            or profile.is_searched
            or trial.has_own_draws
            or not trial.first.complete
            or (known and math.inf not in known.values())
        ):
            return found
        is_screened = any(each.is_screened for each in trial.first_errors.values())
        self._resolutions.append(_resolutions(few_rows if few_rows and is_screened else trial))
        return replace(found, resolutions=self._resolutions[-1])

    def fair(self, profile: Profile, place: Place, *, needs_floor: bool = False) -> tuple[Problem, Expected | None]:
        draw = functools.partial(self._task.problem, device=self._device.kind, rank=self._device.rank, place=place)
        return fair_problem(profile, draw, self._task.oracle, self._link, needs_floor=needs_floor)

    def _trial(self, profile: Profile, caller: Caller, place: Place, *, is_reported: bool) -> ProfileTrial:
        config = self._task.config
        problem, expected = self.fair(profile, place, needs_floor=is_reported or not config.screens)
        trial = ProfileTrial(caller, problem, expected, self._task.oracle, config, is_reported=is_reported)
        trial.negligible = self._noise if profile.is_searched else {}
        require_what_is_not_owed(trial)
        self._has_own_draws = trial.has_own_draws = self._has_own_draws or sampling.has_own_draws(trial)
        if trial.has_own_draws:
            trial.first_errors, trial.notes = {}, [*trial.notes, sampling.NOTE]
        require_settled_shapes(trial)
        return trial

    def _looks_for_raw_stores(self, first: ProfileTrial) -> bool:
        """PyTorch's own kernels make their tensors out of sight, and XLA's tensors have no memory yet."""
        task = self._task
        if self._margins or "in_bounds" in task.config.limits.skip_checks:
            return False
        if (task.stock is None and task.op.plain is None) or self._device.kind == "xla" or self._link.world_size > 1:
            return False
        return first.first.complete and not (task.config.stops_at(first.profile.name) and _is_wrong(first))

    def _few_rows(self, whole: ProfileTrial) -> ProfileTrial | None:
        """A part of a large example, if it can stand in for the whole in the checks of behaviour."""
        part = copy.copy(self._task.op.profiles[0])
        part.settings, part.is_derived = {**part.settings, **self._task.op.few_rows}, True
        try:
            trial = self._trial(part, whole.caller, whole.problem.place, is_reported=True)
        except CannotJudgeError:
            return None
        is_fit = trial.first.complete and (_is_wrong(whole) or not _is_wrong(trial))
        if not all(whole.gather(is_fit and not evidence.blind_spot(evidence.combined([_resolutions(trial)])))):
            return None
        trial.overwrites, trial.overruns = whole.overwrites, whole.overruns
        return trial


def _is_wrong(trial: ProfileTrial) -> bool:
    return any(each.budget_used > 1 for each in trial.first_errors.values())


def _resolutions(trial: ProfileTrial) -> evidence.Resolutions:
    """Gradients that underflow are judged under a loss scale."""
    found = trial.first_expected.resolutions()
    return {
        key: each for key, each in found.items() if not (key[0] == "gradient" and trial.underflows and each == math.inf)
    }


def _run_checks(
    trial: ProfileTrial, few_rows: ProfileTrial | None, config: CheckConfig, failed: Collection[str]
) -> dict[str, CheckResult]:
    results: dict[str, CheckResult] = {}
    idle = {*failed, *checks.ENGINES} - set(config.engines if trial.caller.link.world_size > 1 else ())
    idle |= checks.PROMISED.keys() - {*config.limits.promises, *trial.problem.op.checks}
    if config.only_checks:
        idle |= checks.for_op(trial.problem.op).keys() - {"runs", *config.only_checks}
    if trial.problem.op.shards:  # its ranks share out the tensors, and not the batch
        idle |= {"ranks", "other_batches", "batch_invariant", "past_int32", *checks.ENGINES}
    table = checks.for_searched(trial.profile) if trial.profile.is_searched else checks.for_op(trial.problem.op)
    for name, check in (checks.for_sampled() if trial.has_own_draws else table).items():
        if name in config.limits.skip_checks or name in idle or (config.only_among_ranks and not check.on_every_rank):
            continue
        on_few_rows = few_rows is not None and not check.size_matters(trial)
        result = _run_check(name, check, few_rows if few_rows and on_few_rows else trial)
        if on_few_rows and any(trial.gather(bool(result and result.failures))):  # the example must bear it out
            result = _run_check(name, check, trial)
        if result:
            results[name] = result
        if (config.stops_early or (config.remedy and name == "backward")) and any(trial.gather(_any_failed(results))):
            break
    return results


def _any_failed(results: Mapping[str, CheckResult]) -> bool:
    return any(result.failures for result in results.values())


def _run_check(name: str, check: checks.Check, trial: ProfileTrial) -> CheckResult | None:
    trial.check = name
    try:
        records = check.judge(trial) if check.applies(trial) else None
    except RunFailedError as error:
        # With no breakdown, it was another rank that failed, and that rank reports it.
        records = [*error.seen.breakdowns] or None
    if records is None:
        return None
    failures = [record for record in records if isinstance(record, Failure)]
    measurements = [record for record in records if isinstance(record, Measurement)]
    return CheckResult(status="fail" if failures else "pass", failures=failures, measurements=measurements)
