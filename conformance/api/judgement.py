"""What `verify` returns."""

import functools
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields
from typing import Any

from torch import Tensor

from conformance.checking.variant import Variant
from conformance.deriving.operands import Operands
from conformance.oracle.problem import Problem
from conformance.report import escape
from conformance.report.diagnosis import diagnose, resolution_in_words
from conformance.results.failure import Failure
from conformance.results.model import CellResult, Searched, Verdict
from conformance.spec.severity import Severity, rank, worst

_FAR_OVER = 10_000  # times the budget


Call = tuple[tuple[Any, ...], dict[str, Any], dict[str, Any]]  # args, kwargs, and a module's state


def _gone(*_: object) -> Any:
    raise ValueError("a verdict no longer has its inputs once it has been pickled, or the kernel has broken its device")


@dataclass(frozen=True)
class Behind:
    """The plainest input on which a failure was seen, and how the kernel was called on it."""

    problem: Problem
    variant: Variant
    operands: Operands
    failure_like: Callable[[Failure], Failure]  # as it shows on this input

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        problem, variant, tensors = self.problem, self.variant, {}
        for name, value in problem.tensors.items():
            where = "cpu" if name in self.operands.on_host else self.operands.device
            laid = variant.lay_out(name, value.to(where)).detach()
            tensors[name] = laid.requires_grad_(name in problem.differentiable and variant.expects_gradient(name))
        return tensors

    def call(self) -> Call:
        operands, lent = self.operands, self.operands.state.kernel.lent
        arguments = operands.arguments_at(self.problem.profile, self.tensors)
        args, kwargs = operands.example.spread(operands.kernel, arguments)
        return args, kwargs, {path: self.tensors[name].detach() for path, name in lent.items()}


@dataclass(frozen=True)
class Fault:
    """One failure of one check. `dtype` and `autocast` are spelled as in matrix.yaml.

    Its `args` and `kwargs` are the failing input, with its layouts and its garbage. For a module, first call
    `load_state_dict(fault.state, strict=False)`. They are drawn again on request, so a pickled verdict has none.
    """

    check: str
    profile: str | None  # the input on which it showed
    tensor: str | None
    dtype: str
    autocast: str
    message: str
    severity: Severity | None = None  # `everyday`, `at_scale` or `extreme`
    when: tuple[str, ...] = ()  # how its plainest input differs from the example
    _make: Callable[[], Call] = field(default=_gone, repr=False, compare=False)

    @functools.cached_property
    def _call(self) -> Call:
        return self._make()

    @property
    def args(self) -> tuple[Any, ...]:
        return self._call[0]

    @property
    def kwargs(self) -> dict[str, Any]:
        return self._call[1]

    @property
    def state(self) -> dict[str, Any]:
        """What a module held, for its `load_state_dict(..., strict=False)`."""
        return self._call[2]

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)} | {"_make": _gone}

    def __str__(self) -> str:
        return f'{self.check} in {self.dtype}, autocast {self.autocast}, on "{self.profile}": {self.message}'


@dataclass(frozen=True)
class Setting:
    """One dtype and autocast mode."""

    cell: CellResult
    # The one that decides comes first. The other costs a further run, so a pass leaves it until it is printed.
    by_floor: Callable[[], dict[str, Verdict]] = dict
    behind: Callable[[Failure], AbstractContextManager[Behind]] = _gone

    def faults(self) -> Iterator[Fault]:
        cell = self.cell
        for check, each in cell.failures():
            told = (each.profile, each.tensor, cell.dtype, cell.autocast, each.message, each.severity, (*each.when,))
            yield Fault(check, *told, functools.partial(self._call_behind, each))

    def _call_behind(self, failure: Failure) -> Call:
        with self.behind(failure) as found:
            return found.call()

    def settled(self) -> "Setting":
        """It then holds nothing of the user's."""
        return Setting(self.cell, functools.partial(dict, self.by_floor()))

    def diagnosis(self) -> str:
        cell = self.cell
        title = f"{cell.kernel} · {cell.dtype} · autocast {cell.autocast} · {cell.device}"
        if not cell.ran:
            return f"NOT JUDGED {title}\n{textwrap.indent(str(cell.reason), '  ')}"
        title += f" · {resolution_in_words(cell.resolution)}" if cell.resolution is not None else ""
        lines = diagnose(cell, None).splitlines()[1:] if cell.unexpected else ()
        return "\n".join([f"{cell.status.upper()} {title}", *lines])

    def __str__(self) -> str:
        cell, lines = self.cell, [self.diagnosis()]
        if not cell.ran:
            return lines[0]
        told = [
            *(("floors", text) for text in self._floors()),
            *[("observed", ", ".join(cell.observations))] * bool(cell.observed),
            ("checks", ", ".join(cell.checks)),
            ("profiles", ", ".join(self._profiles())),
            *[("search", _in_words(cell.searched))] * bool(cell.searched),
            *(("untried", str(each)) for each in cell.untried if not cell.failing),
            *(("left out", text) for text in self._left_out()),
            *(("note", note) for note in cell.notes),
        ]
        lines += [
            textwrap.fill(text, 120, initial_indent=f"  {label:<9} ", subsequent_indent=" " * 12)
            for label, text in told
        ]
        return "\n".join(lines)

    def _floors(self) -> list[str]:
        """The share of its budget that the worst tensor uses, on the profiles that both floors were worked out for."""
        told, by_floor = [], self.by_floor()
        for profile in min((each.profiles for each in by_floor.values()), key=len, default=()):
            shares = {floor: budget_used(verdict, profile) for floor, verdict in by_floor.items()}
            if all(share < float("inf") for share in shares.values()):
                (floor, share), (other, others) = shares.items()
                used, otherwise = (
                    f"{each:,.0%}" if each < _FAR_OVER else f"over {_FAR_OVER:,.0%}" for each in (share, others)
                )
                told.append(f'"{profile}" uses {used} of its budget under {floor}, and {otherwise} under {other}')
        return told

    def _profiles(self) -> list[str]:
        example, named = next(iter(self.cell.profiles.values())).sizes, []
        for index, (name, each) in enumerate(self.cell.profiles.items()):
            differs = each.sizes and (not index or each.sizes != example)
            named.append(name + (f"\N{NO-BREAK SPACE}({'×'.join(map(str, each.sizes.values()))})" if differs else ""))
        return named

    def _left_out(self) -> list[str]:
        alike: dict[str, list[str]] = {}
        for skip in self.cell.skips:
            why = f"the kernel raised {skip.refusal}" if skip.refusal else skip.reason or "as asked"
            alike.setdefault(why, []).append(skip.name)
        return [f"{', '.join(names)}: {why}" for why, names in alike.items()]


def _in_words(searched: Searched | None) -> str:
    return f"{searched.inputs:,} more inputs, in which {searched.pairs:,} pairs of changes met" if searched else ""


def budget_used(verdict: Verdict, profile: str) -> float:
    """Infinite if nothing was measured."""
    measured = [
        each for name in ("forward", "backward") if name in verdict.checks for each in verdict.checks[name].measurements
    ]
    return max((each.budget_used for each in measured if each.profile == profile), default=float("inf"))


class Judgement:
    """What `verify` returns. Print it for the diagnosis, and for what ran.

    ok: whether the kernel passed in every dtype and autocast mode. It is false, with no failures, if it was not judged.
    failures: a list of `Fault`, the shrunk ones first.
    severity: the worst among the failures.
    untried: what was never varied or judged, each with a `name` and a `reason`.
    """

    def __init__(self, settings: Sequence[Setting]) -> None:
        self.settings = settings
        self.ok = all(each.cell.status == "pass" for each in settings)
        self.failures = sorted((it for each in settings for it in each.faults()), key=lambda it: not it.when)
        self.untried = list({str(it): it for each in settings for it in each.cell.untried}.values())
        self.severity = worst(each.severity for each in self.failures)

    def __bool__(self) -> bool:
        return self.ok

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"settings": [each.settled() for each in self.settings]}

    def diagnosis(self) -> str:
        """Without the lists of what ran. It is empty if there is nothing to complain of."""
        wrong = [each for each in self._worst_first() if each.cell.status != "pass" and not each.cell.known]
        return escape.plain("\n".join(each.diagnosis() for each in wrong))

    def _worst_first(self) -> list[Setting]:
        return sorted(self.settings, key=lambda each: (each.cell.status == "pass", rank(each.cell.severity)))

    def __str__(self) -> str:
        self.settings = [each.settled() for each in self.settings]
        return escape.plain("\n".join(map(str, self._worst_first()))).replace("\N{NO-BREAK SPACE}", " ")

    __repr__ = __str__
