"""From the ranks' reports to a verdict. Imports no torch, so that a supervisor of ranks can use it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from conformance.checking import evidence
from conformance.checking.options import accepted_options
from conformance.results.failure import Failure, Raised, Skip, Untried
from conformance.results.model import CheckResult, Measurement, ProfileResult, Searched, Status, Trait, Verdict
from conformance.spec import policy
from conformance.spec.formats import FP32
from conformance.spec.precision import Precision
from conformance.spec.profiles import Limits
from conformance.spec.space import When

PLAIN_CHECKS = ("runs", "dtype", "forward", "backward")  # they judge the plain call
_CLEARLY = 5  # times worse
_NOT_TRIED = "no profile that ran suits it; a check of batches needs independent rows"


@dataclass(frozen=True)
class CheckConfig:
    """How a kernel is to be checked, whatever its op."""

    precision: Precision = field(default_factory=Precision)
    limits: Limits = field(default_factory=Limits)
    seed: int = 0
    engines: tuple[str, ...] = ()
    may_refuse_half: bool = False
    remedy: str | None = None  # the code of a workaround to call it through
    first_profile: str | None = None  # the one to start with
    only_profiles: tuple[str, ...] = ()  # if not all
    only_checks: tuple[str, ...] = ()  # likewise
    reruns_once: bool = False  # the checks that run the kernel again use the first profile alone
    only_among_ranks: bool = False  # what a further rank cannot change has been judged on one
    reports_figures: bool = True  # of every profile, and not only of the first and of those that fail
    effort: float = 1.0
    searches: bool = True
    found: tuple[str, ...] = ()  # the inputs that an earlier search has found, which run as further profiles
    has_margins: bool = False  # an earlier run has shown that it needs them, so its first call gets them too
    stops_early: bool = False  # at the first failure
    suspects: tuple[str, ...] = ()  # the inputs that failed last time, with which the search starts
    stops_at_suspects: bool = False  # they run straight after the first profile, and a failure ends it
    screens: bool = True  # off only to show that the screen changes no verdict

    def stops_at(self, profile: str) -> bool:
        """If that fails."""
        return bool(self.remedy) or self.stops_early or (self.stops_at_suspects and profile in self.suspects)

    def after(self, verdict: Verdict) -> "CheckConfig":
        """For judging the kernel again on what that has found, with no new search."""
        found = (each.input for _, each in verdict.failures() if each.input and each.input == each.profile)
        learnt = replace(self, found=tuple(dict.fromkeys(found)), has_margins="in_bounds" in verdict.checks)
        return replace(learnt, searches=False, suspects=(), stops_at_suspects=False)


@dataclass(frozen=True)
class ProfileReport:
    profile: str
    rank: int
    result: ProfileResult | None = None  # None if the profile was left out
    checks: dict[str, CheckResult] = field(default_factory=dict)
    skips: list[Skip] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    raised: bool = False  # in any run
    refusal: Raised | None = None  # the first run's forward pass raised, seemingly over its dtypes
    uses_b: bool = False
    has_gradients: bool = False
    cost: float = 1  # as a multiple of the usual one
    aims: tuple[str, ...] = ()  # what the profile finds
    observed: dict[Trait, bool] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)  # those that YAML can spell
    obstacle: str | None = None  # why the kernel cannot be judged at all
    gaps: Sequence[str] = ()  # why it cannot pass, though it may fail
    resolutions: evidence.Resolutions | None = None  # None if the decoys were not tried
    leads: Mapping[str, str] = field(default_factory=dict)
    outside_domain: Sequence[Mapping[str, str]] = ()  # for each failure: by argument, the example's range that it left
    when: When | None = None  # what its failures need
    searched: Searched | None = None
    untried: Mapping[str, str] = field(default_factory=dict)

    @property
    def checks_failed(self) -> set[str]:
        return {name for name, each in self.checks.items() if each.failures}


def decide(
    reports: Sequence[ProfileReport], config: CheckConfig, ending: tuple[Status, Failure] | None = None
) -> Verdict:
    """`ending` is what stopped the ranks before their last report, if anything did."""
    reports, limits = sorted(reports, key=lambda report: report.rank), config.limits
    if obstacle := next((report.obstacle for report in reports if report.obstacle), None):
        return Verdict(status="error", reason=obstacle)
    ran = [report for report in reports if report.result]
    refusals = _legitimate_refusals(ran, config)
    accepted = [report for report in ran if report.profile not in refusals]
    skips = [
        *(Skip(kind="profile", name=name) for name in limits.skip_profiles),
        *(Skip(kind="check", name=name) for name in limits.skip_checks),
        *(skip for report in reports for skip in report.skips),
        *refusals.values(),
    ]
    tried = {*(name for report in ran for name in report.checks), *(skip.name for skip in skips)}
    skips += [Skip(kind="check", name=name, reason=_NOT_TRIED) for name in limits.promises if name not in tried]
    fallbacks = list(dict.fromkeys(operator for report in reports for operator in report.fallbacks))
    notes = dict.fromkeys(note for report in reports for note in report.notes)
    result = Verdict(
        status="pass",
        checks=_merge_checks([*accepted, *(each for each in reports if each.searched)]),
        profiles=dict(_profiles(reports)),
        skips=list({repr(skip): skip for skip in skips}.values()),
        searched=next((each.searched for each in reports if each.searched), None),
        untried=[
            Untried(name=n, reason=it)
            for n, it in {n: it for each in reports for n, it in each.untried.items()}.items()
        ],
        notes=[*notes, *(f"{operator} falls back to the CPU" for operator in fallbacks)],
        fallbacks=fallbacks,
        forward_only=bool(ran) and not any(report.has_gradients for report in ran),
        observed={t: all(each.observed.get(t, True) for each in ran) for report in ran for t in report.observed},
    )
    if ending:
        # A check that did not see every profile has not passed.
        result.checks = {name: check for name, check in result.checks.items() if check.failures}
        result.end(*ending)
    elif any(result.failures()):
        result.status = "fail"
        _note_what_is_needed(result, {each.profile: each.when for each in reports if each.when})
        _drop_unfounded_hints(result, {aim for report in reports for aim in report.aims})
        result.accepted_options = accepted_options(result, {each.profile: each.options for each in accepted}, limits)
        result.leads = dict(_leads(accepted))
        if "ranks" not in limits.skip_checks:
            _blame_ranks(result)
    elif refusals and not any(report.uses_b or not config.precision.mixed for report in accepted):
        refusal = next(iter(refusals.values())).refusal
        return Verdict(status="unsupported", reason=f"forward raised {refusal}", refusal=refusal)
    elif not config.remedy:
        tried_decoys = [each.resolutions for each in accepted if each.resolutions is not None]
        found, gaps = evidence.combined(tried_decoys), [gap for each in accepted for gap in each.gaps]
        if not accepted and reports:
            gaps.append(
                "; ".join(["no input could be judged", *(skip.message for skip in (result.skips[0], result.skips[-1]))])
            )
        if reason := next(iter(gaps), None) or (tried_decoys and evidence.blind_spot(found)):
            return Verdict(status="error", reason=reason)
        is_judged = {"output": "forward" not in limits.skip_checks, "gradient": "backward" not in limits.skip_checks}
        judged = {key: each for key, each in found.items() if is_judged[key[0]]}
        result.resolution = evidence.coarsest(judged) if judged else None
        result.notes += evidence.notes_on(found)
    _keep_worst_rank(result)
    return result


def _leads(reports: Sequence[ProfileReport]) -> Iterator[tuple[str, str]]:
    yield from (item for report in reports for item in report.leads.items())
    left = [each for report in reports for each in report.outside_domain]
    if left and all(left):
        ranges = {name: words for each in left for name, words in each.items()}
        names = [name for name in ranges if all(name in each for each in left)] or list(ranges)
        there = " and ".join(f"{name} is {ranges[name]}" for name in names)
        yield (
            "domain",
            (
                f"it fails only on values outside the example's domain, in which {there}. If the kernel is not meant"
                f" for others, pass fixed={names!r}"
            ),
        )


def _profiles(reports: Sequence[ProfileReport]) -> Iterator[tuple[str, ProfileResult]]:
    """As the lowest rank that ran each one saw it."""
    firsts = {report.profile: report for report in reversed(reports) if report.result}
    for name in dict.fromkeys(each.profile for each in reports):
        if (report := firsts.get(name)) and report.result:
            given_up = {skip.name: skip.wanted for skip in report.skips if skip.kind == "setting"}
            yield report.profile, report.result.model_copy(update={"given_up": given_up})


def is_failure(report: ProfileReport, config: CheckConfig) -> bool:
    return bool(report.checks_failed) and not _legitimate_refusals([report], config)


def _legitimate_refusals(reports: Sequence[ProfileReport], config: CheckConfig) -> dict[str, Skip]:
    """The profiles that every rank turned down and was entitled to. A refusal is no cure, so a remedy has none."""
    precision = config.precision
    if precision.autocast or config.remedy:
        return {}
    any_half = config.may_refuse_half and (precision.inputs != FP32 or precision.mixed)
    accepted_somewhere = {report.profile for report in reports if not report.refusal}
    return {
        report.profile: Skip(kind="profile", name=report.profile, refusal=report.refusal)
        for report in reports
        if report.profile not in accepted_somewhere and (any_half or (precision.mixed and report.uses_b))
    }


def _merge_checks(reports: Sequence[ProfileReport]) -> dict[str, CheckResult]:
    merged: dict[str, CheckResult] = {}
    for report in reports:
        for name, check in report.checks.items():
            total = merged.setdefault(name, CheckResult(status="pass"))
            total.failures += check.failures
            total.measurements += check.measurements
            total.status = "fail" if total.failures else "pass"
    return merged


def _note_what_is_needed(result: Verdict, by_profile: Mapping[str, When]) -> None:
    """A shrunk input may show only some of a profile's failures. The others keep the profile's own."""
    for profile, when in by_profile.items():
        own = [(check, each) for check, each in result.failures() if each.profile == profile]
        if profile != when.input:
            plain = [(check, each) for check, each in own if check in PLAIN_CHECKS]
            own = [(check, each) for check, each in plain if each.label in when.tensors] or plain
        for _, failure in own:
            failure.input, failure.when, failure.severity = when.input, list(when.words), when.severity


def _drop_unfounded_hints(result: Verdict, aims: Collection[str]) -> None:
    """A profile's aim explains nothing if the plainest profile is about as wrong, or another far worse."""
    plainest = next(iter(result.profiles))
    wrong = [(f, result.budget_used(name, f)) for name, f in result.failures() if name in ("forward", "backward")]
    baseline = max((used for failure, used in wrong if failure.profile == plainest), default=0)
    worst = max((used for _, used in wrong), default=0)
    for failure, used in ((failure, used) for failure, used in wrong if failure.likely in aims):
        overshadowed = used < _CLEARLY < worst / used
        if overshadowed or baseline > _CLEARLY or used <= _CLEARLY * baseline:
            failure.likely = None


def _blame_ranks(result: Verdict) -> None:
    """Fail `ranks` too for a fault that rank 0 does not have, unless the other rank's data could explain it."""
    plainest = next(iter(result.profiles))
    for name, failure in list(result.failures()):
        on_rank_0_too = any(each.rank == 0 for each in result.checks[name].failures)
        if name not in PLAIN_CHECKS or on_rank_0_too:
            continue
        if failure.profile == plainest and result.budget_used(name, failure) > policy.CLEARLY_WORSE:
            likely = "the kernel uses rank 0's device, state or data"
            result.add_failure("ranks", Failure(kind="off_rank_0", remark=name, rank=failure.rank, likely=likely))
            return


def _keep_worst_rank(result: Verdict) -> None:
    for check in result.checks.values():
        worst: dict[tuple[str, str], Measurement] = {}
        for each in check.measurements:
            key = (each.profile, each.tensor)
            worst[key] = max(worst.get(key, each), each, key=lambda measured: measured.budget_used)
        check.measurements = list(worst.values())
