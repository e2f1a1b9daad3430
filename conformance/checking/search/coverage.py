"""What a search has tried, and what it has not."""

import itertools
from collections.abc import Iterator, Sequence

from conformance.checking.checks import OF_THE_PLAIN_CALL, OF_THE_SEARCH
from conformance.checking.search.branches import Branches
from conformance.checking.search.pairs import Pairs
from conformance.checking.verdict import ProfileReport
from conformance.results.failure import Skip
from conformance.results.model import CheckResult, Searched
from conformance.spec.space import SEARCH, Level, Space

_MOST_NAMED = 6
_LONG = 4096


class Coverage:
    def __init__(self, space: Space, named: Sequence[ProfileReport]) -> None:
        self._space, self._inputs, self._checks = space, 0, set[str]()
        self._refused: set[str] = set()
        self.lengths: dict[str, set[int]] = {}  # by size, those that ran
        self.left_out: dict[str, dict[str, str]] = {}  # by factor and level, why
        for report in named:
            self._note_lengths(report)

    def note(self, report: ProfileReport) -> None:
        self._inputs += 1
        # Which of the others an input counts for is chance, and the gate would miss one that went.
        self._checks.update(report.checks.keys() & {*OF_THE_PLAIN_CALL, *OF_THE_SEARCH})
        self._note_lengths(report)

    def _note_lengths(self, report: ProfileReport) -> None:
        for size, length in report.result.sizes.items() if report.result else ():
            self.lengths.setdefault(size, set()).add(length)

    def leave_out(self, level: Level, skip: Skip) -> None:
        reason = f"the kernel raised {skip.refusal}" if skip.refusal else str(skip.reason)
        self.left_out.setdefault(level.factor, {})[level.name] = reason
        self._refused |= {str(level)} if skip.refusal else set()

    def report(self, pairs: Pairs, branches: Branches, *, has_failed: bool) -> ProfileReport:
        met, possible = pairs.coverage()
        untried = {**self._space.untried, **dict(self._untried())}
        if not has_failed:
            untried |= {each.place: str(each) for each in itertools.islice(branches.untaken(), _MOST_NAMED)}
        if met < possible and not has_failed:
            untried["pairs"] = (
                f"{possible - met:,} of {possible:,} pairs of changes were never made in one input; raise effort"
            )
        limited = {each.name for each in self._space.factors if each.kind in ("size", "option", "layout")}
        taken = {str(level) for level, uses in pairs.uses.items() if uses and level.factor in limited}
        refused = sorted(self._refused - taken)
        searched = Searched(
            inputs=self._inputs, pairs=met, possible_pairs=possible, taken=sorted(taken), refused=refused
        )
        checks = {name: CheckResult(status="pass") for name in sorted(self._checks)}
        return ProfileReport(SEARCH, 0, checks=checks, searched=searched, untried=untried)

    def _untried(self) -> Iterator[tuple[str, str]]:
        for factor in self._space.factors:
            if left_out := self.left_out.get(name := factor.name):
                names = ", ".join(list(left_out)[:_MOST_NAMED]) + " and more" * (len(left_out) > _MOST_NAMED)
                why = next(iter(left_out.values()))
                yield name, why if factor.kind in ("gradient", "invented") else f"{names} did not run: {why}"
            elif factor.kind == "size" and not factor.is_asked_for and name not in self._space.untried:
                longest, wanted = max(self.lengths[name]), min(_LONG, factor.levels[-1].settings[name])
                if longest < wanted:
                    yield name, f"it never passed {longest:,}, since that is dear; raise effort"
