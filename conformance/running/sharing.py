"""Having the workers examine a cell. A built-in kernel's cells share the work that they have in common."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cachetools import LRUCache

from conformance.checking.verdict import CheckConfig, ProfileReport
from conformance.isolation.group import Outcome
from conformance.isolation.pool import Pool
from conformance.results.model import CheckResult
from conformance.running.jobs import CellJob, handler_request
from conformance.running.plan import Plan
from conformance.spec.space import is_searched

_REMEMBERED = 128  # outcomes; the cells that share one follow each other
_ON_ONE_RANK = (
    "one rank ran all but the largest of the heavy profiles, and the checks that a further rank cannot change"
)
_WITHOUT_AUTOCAST = "autocast was seen to change nothing, so the verdict is that of the run without it"


class Examiner:
    def __init__(self, pool: Pool, plan: Plan) -> None:
        self._pool, self._plan, self._planned = pool, plan, {*plan.cells}
        self._known: LRUCache[str, Outcome] = LRUCache(_REMEMBERED)

    def outcome(self, job: CellJob) -> Outcome:
        """Its reports are the caller's to change."""
        return copy.deepcopy(self._shared(job)) if job.may_share else self._ask("check_cell", job)

    def _shared(self, job: CellJob) -> Outcome:
        if job.cell.autocast != "off" and self._ignores_autocast(job):
            precision = replace(job.config.precision, autocast=None)
            plain = self._shared(
                replace(job, cell=replace(job.cell, autocast="off"), config=replace(job.config, precision=precision))
            )
            # Autocast allows further dtypes.
            if not (plain.mishap or any("dtype" in each.checks_failed for each in reports_in(plain))):
                return _noted(plain, _WITHOUT_AUTOCAST)
        if job.cell.world_size > 1:
            searches = job.config.searches and replace(job.cell, world_size=1) in self._planned  # to share its run
            alone = self._remembered(
                "check_cell", _on_one_rank(replace(job, config=replace(job.config, searches=searches)))
            )
            if not alone.mishap:
                together = self._remembered(
                    "check_cell", replace(job, config=replace(job.config, only_among_ranks=True))
                )
                inherited = [] if together.mishap else _inherited(reports_in(alone), reports_in(together))
                return _noted(replace(together, items=[*inherited, *together.items]), _ON_ONE_RANK)
        return self._remembered("check_cell", job)

    def _ignores_autocast(self, job: CellJob) -> bool:
        """Under the cell's own limits and workaround."""
        limits = self._plan.job(job.cell).config.limits  # not those of one step of a bisection
        config = CheckConfig(job.config.precision, limits, job.config.seed, remedy=job.config.remedy)
        return bool(self._remembered("ignores_autocast", _on_one_rank(replace(job, config=config))).answer)

    def _remembered(self, handler: str, job: CellJob) -> Outcome:
        if (key := repr((handler, job))) not in self._known:
            self._known[key] = self._ask(handler, job)
        return self._known[key]

    def _ask(self, handler: str, job: CellJob) -> Outcome:
        return self._pool.request(job.group, handler_request(handler, job))


def reports_in(outcome: Outcome) -> list[ProfileReport]:
    return [each for each in outcome.items if isinstance(each, ProfileReport)]


def _on_one_rank(job: CellJob) -> CellJob:
    return replace(job, cell=replace(job.cell, world_size=1))


def _noted(outcome: Outcome, note: str) -> Outcome:
    return replace(outcome, items=[*outcome.items, ProfileReport("", 0, notes=[note])])


def _inherited(alone: Sequence[ProfileReport], together: Sequence[ProfileReport]) -> Iterator[ProfileReport]:
    """Without the search, which several ranks do not run, and without the failures that they have shown again."""
    repeated = {(each.profile, name) for each in together for name in each.checks_failed}
    for report in (each for each in alone if not (is_searched(each.profile) or each.when)):
        checks = {
            name: _of_any_rank(each) for name, each in report.checks.items() if (report.profile, name) not in repeated
        }
        yield replace(report, checks=checks)


def _of_any_rank(check: CheckResult) -> CheckResult:
    return check.model_copy(update={"failures": [each.model_copy(update={"rank": None}) for each in check.failures]})
