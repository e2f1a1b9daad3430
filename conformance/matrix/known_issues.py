"""Known-issues files: which failures the exit status forgives."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from pydantic import Field, PositiveInt, field_validator, model_validator

from conformance import cases
from conformance.errors import UsageError, suggestion, unknown
from conformance.matrix.document import Document
from conformance.matrix.kernel import Kernel, OpSummary
from conformance.matrix.schema import OneOrMore, Selector
from conformance.results.failure import Failure, Raised, gist
from conformance.results.migration import reworded
from conformance.results.model import CellResult, Environment, KnownAs
from conformance.spec.space import is_searched

_FLAGS = ("native_fp16", "native_bf16")
_HARDWARE = ("cpu_capability", "gpu")


class Entry(Selector):
    """It forgives only what it names. It may also name a `dtype`, `autocast`, `device` and `world_size`."""

    kernel: OneOrMore[str]
    op: OneOrMore[str]  # or a test's id; one without parameters stands for all of them
    reason: str
    check: OneOrMore[str] | None = None  # an entry needs this or `status`
    # a crash or a hang is forgiven only if it is named here
    status: OneOrMore[Literal["fail", "crash", "timeout"]] | None = None
    profile: OneOrMore[str] | None = None  # names or patterns; `"*=*"` is any searched input
    tensor: OneOrMore[str] | None = None  # likewise; `bias` and `bias.grad` both match that gradient
    message: OneOrMore[str] | None = None  # text within the failure's message
    # An exception's type and text, as in `RuntimeError: no kernel for width #`. The first 30 words must agree. Figures,
    # dtypes and paths are not compared, and `#` stands for them.
    error: OneOrMore[str] | None = None
    link: str | None = None  # an address that is shown beside the reason
    documented: bool = False  # the kernel's makers call this behaviour expected
    # The environment: any package with a version range, `cpu_capability` (such as AVX2), `native_fp16` and
    # `native_bf16` (true or false), and `gpu` (text within its name).
    when: dict[str, Any] = Field(default_factory=dict)
    # in a built-in entry: the sizes from which an audit shows it
    starts_at: dict[str, PositiveInt] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _names_a_failure(self) -> "Entry":
        if self.check is None and self.status is None:
            raise ValueError("a known issue needs 'check' or 'status'")
        return self

    @field_validator("message")
    @classmethod
    def _in_either_wording(cls, texts: list[str] | None) -> list[str] | None:
        return texts and list(dict.fromkeys([*texts, *map(reworded, texts)]))

    @field_validator("when")
    @classmethod
    def _conditions_parse(cls, when: dict[str, Any]) -> dict[str, Any]:
        for key, value in when.items():
            if key in _FLAGS and not isinstance(value, bool):
                raise ValueError(f"{key} takes true or false, got {value!r}")
            if key not in _FLAGS + _HARDWARE:
                try:
                    SpecifierSet(str(value))
                except InvalidSpecifier:
                    hint = suggestion(key, _FLAGS + _HARDWARE)
                    raise ValueError(f"{key}: {value!r} is not a version range such as '>=2.9'{hint}") from None
        return when


@dataclass(frozen=True)
class KnownIssue:
    entry: Entry
    place: str
    built_in: bool

    @property
    def packages(self) -> list[str]:
        return [key for key in self.entry.when if key not in _FLAGS + _HARDWARE]

    @property
    def of_tests(self) -> bool:
        return any(map(is_a_test, self.entry.op))

    def selects(self, cell: CellResult) -> bool:
        """A test's id stands for all its assertions, and without its parameters for all of those."""
        test = re.sub(r" #\d+$", "", cell.op)
        names = {test, test.partition("[")[0]} - {cell.op} if is_a_test(test) else set()
        return self.entry.selects(
            cell.model_copy(update={"op": op})
            if (op := next((it for it in self.entry.op if it in names), None))
            else cell
        )

    def without_ops(self, ops: Collection[str]) -> "KnownIssue":
        return replace(self, entry=self.entry.model_copy(update={"op": [op for op in self.entry.op if op not in ops]}))

    def holds_in(self, environment: Environment) -> bool:
        return all(_condition_holds(key, value, environment) for key, value in self.entry.when.items())

    def covers(self, cell: CellResult, check: str, failure: Failure) -> bool:
        entry = self.entry
        # A crash or a hang is forgiven only by an entry that says so.
        status = cell.status if failure.fatal else "fail"
        return (
            self.selects(cell)
            and status in (entry.status or ["fail"])
            and check in (entry.check or [check])
            and _matches(failure.profile, entry.profile)
            and (
                _matches(failure.tensor, entry.tensor)
                or _matches(failure.tensor and f"{failure.tensor}.grad", entry.tensor)
            )
            and (entry.message is None or any(text in failure.message for text in entry.message))
            and (entry.error is None or _is_one_of(failure.raised, entry.error))
        )


def is_a_test(op: str) -> bool:
    return "::" in op


def read_known_issues(path: Path, op_names: Sequence[str] | None, *, built_in: bool) -> list[KnownIssue]:
    """Without `op_names`, an entry may name any op."""
    document = Document.read(path)
    entries = document.validate(list[Entry], empty=[])
    for index, entry in enumerate(entries):
        for op in entry.op:
            if op_names is not None and op not in op_names and not is_a_test(op):
                raise document.error((index, "op"), unknown("op", op, op_names))
    name = f"built-in {path.relative_to(cases.FOLDER)}" if built_in else document.name
    return [KnownIssue(entry, f"{name}:{document.lines[index,]}", built_in) for index, entry in enumerate(entries)]


def built_in_issues(op_names: Sequence[str]) -> list[KnownIssue]:
    return [issue for file in cases.KNOWN_ISSUES for issue in read_known_issues(file, op_names, built_in=True)]


def check_names(issue: KnownIssue, ops: Mapping[str, OpSummary]) -> None:
    """Refuse a check or profile that none of the entry's ops has."""
    if any(op not in ops for op in issue.entry.op):
        return
    checks = dict.fromkeys(check for op in issue.entry.op for check in ops[op].checks)
    profiles = dict.fromkeys(profile for op in issue.entry.op for profile in (*ops[op].profiles, *ops[op].dropped))
    for name in issue.entry.check or ():
        if name not in checks:
            raise UsageError(f"{issue.place}: {unknown('check', name, checks)}")
    for name in issue.entry.profile or ():
        if not (is_searched(name) or any(fnmatchcase(profile, name) for profile in profiles)):
            raise UsageError(f"{issue.place}: {unknown('profile', name, profiles)}")


def mark_known(cell: CellResult, issues: Sequence[KnownIssue]) -> None:
    """Mark each failure that an issue covers, and the cell if that is all of them."""
    used, cell.known = {}, None
    for check, failure in cell.failures():
        failure.known = None
        if issue := next((issue for issue in issues if issue.covers(cell, check, failure)), None):
            failure.known = issue.entry.reason
            used[issue.place] = KnownAs(**issue.entry.model_dump(include={"reason", "link", "documented"}))
    if used and all(failure.known is not None for _, failure in cell.failures()):
        cell.known = list(used.values())


def stale_issues(issues: Iterable[KnownIssue], cells: Sequence[CellResult]) -> list[KnownIssue]:
    """The issues whose cells ran to their end without the failure that they name."""
    return [
        issue
        for issue in issues
        if any(cell.status in ("pass", "fail") and issue.selects(cell) for cell in cells)
        and not any(issue.covers(cell, *failure) for cell in cells for failure in cell.failures())
    ]


def strangers(issues: Iterable[KnownIssue], kernels: Sequence[Kernel]) -> Iterator[tuple[KnownIssue, str]]:
    """The user's entries that name a kernel which the matrix lacks for their ops, each with a hint."""
    for issue in (issue for issue in issues if not (issue.built_in or issue.of_tests)):
        names = [kernel.name for kernel in kernels if kernel.op in issue.entry.op]
        for name in (name for name in issue.entry.kernel if name not in names):
            yield issue, f"the matrix has no {' or '.join(issue.entry.op)} kernel {name!r}{suggestion(name, names)}"


def _matches(name: str | None, patterns: list[str] | None) -> bool:
    return patterns is None or (name is not None and any(fnmatchcase(name, pattern) for pattern in patterns))


def _is_one_of(raised: Raised | None, errors: list[str]) -> bool:
    return raised is not None and gist(str(raised)) in map(gist, errors)


def _condition_holds(key: str, wanted: Any, environment: Environment) -> bool:
    if key in _FLAGS:
        return bool(getattr(environment, key) == wanted)
    if key in _HARDWARE:
        names = [str(name).lower() for name in (wanted if isinstance(wanted, list) else [wanted])]
        actual = (getattr(environment, key) or "").lower()
        return any(name in actual if key == "gpu" else name == actual for name in names)
    try:
        # Nightly and source builds count as the release that they lead to.
        version = Version(environment.packages.get(canonicalize_name(key), "")).base_version
    except InvalidVersion:
        return False
    return SpecifierSet(str(wanted)).contains(version)
