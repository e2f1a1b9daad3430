"""The branches of a kernel's own Python code that no input has taken."""

import ast
import contextlib
import functools
import linecache
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from conformance.loading import is_installed, is_users, package_of
from conformance.torch_compat import before_compiled_calls

_LIBRARIES = {"torch", "triton", "numpy", "einops", *sys.stdlib_module_names}
_ARITHMETIC = (ast.BinOp, ast.operator, ast.Constant, ast.Name, ast.Load)


@dataclass(frozen=True)
class Branch:
    file: str
    condition: ast.expr
    outcome: bool
    lines: range  # of its first statement

    @property
    def place(self) -> str:
        return f"{Path(self.file).name}:{self.condition.lineno}"

    def __str__(self) -> str:
        return f"`{ast.unparse(self.condition)}` was never {str(self.outcome).lower()}, so the code for that never ran"


class Branches:
    """It sees nothing beside a debugger or a coverage tool, and gives up on a compiled kernel."""

    def __init__(self, *, is_wanted: bool) -> None:
        self._is_blind = not is_wanted or sys.gettrace() is not None
        self._awaited: dict[tuple[str, int], dict[int, list[Branch]]] = {}  # by function and line
        self._numbers: dict[Branch, list[int]] = {}  # of those whose condition has been reached
        self._taken: set[Branch] = set()
        self._packages: set[str] = set()

    def untaken(self) -> dict[Branch, list[int]]:
        """Each with the whole numbers in its condition."""
        return {} if self._is_blind else {each: it for each, it in self._numbers.items() if each not in self._taken}

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if not self._is_blind:
                undo.enter_context(before_compiled_calls(self._give_up))
                undo.callback(self._stop)
                sys.settrace(self._on_call)
            yield

    def _give_up(self) -> None:
        self._is_blind = True
        self._stop()

    def _stop(self) -> None:
        if sys.gettrace() == self._on_call:  # or else a breakpoint has taken over
            sys.settrace(None)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        if (awaited := self._awaited.get(key := (code.co_filename, code.co_firstlineno))) is None:
            awaited = self._awaited[key] = _by_line(code) if self._is_own(frame) else {}
        return self._on_line if awaited else None

    def _is_own(self, frame: FrameType) -> bool:
        """Of installed packages, those that the suite or the user's code calls, and not what they depend on."""
        file, caller = (each.f_code.co_filename for each in (frame, frame.f_back or frame))
        if not is_users(file) or package_of(frame) in _LIBRARIES or frame.f_code.co_name == "<module>":
            return False
        if not (is_installed(file) and is_installed(caller) and is_users(caller)):
            self._packages.add(package_of(frame))
        return package_of(frame) in self._packages

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        code, line = frame.f_code, frame.f_lineno
        for branch in self._awaited[code.co_filename, code.co_firstlineno].pop(line, ()):
            if line in branch.lines:
                self._taken.add(branch)
            else:
                self._numbers[branch] = list(_numbers_in(branch.condition, frame))
        return self._on_line


def _by_line(code: CodeType) -> dict[int, list[Branch]]:
    """Each branch, under the first line of its condition and under its own."""
    own, found = {line for *_, line in code.co_lines() if line}, dict[int, list[Branch]]()
    for branch in _branches_in(code.co_filename, "".join(linecache.getlines(code.co_filename))):
        if all(firsts := [min(own.intersection(it), default=0) for it in (_lines_of(branch.condition), branch.lines)]):
            for line in firsts:
                found.setdefault(line, []).append(branch)
    return found


@functools.lru_cache
def _branches_in(file: str, source: str) -> Sequence[Branch]:
    """Less those that end in an error, which are refusals."""
    found = []
    with contextlib.suppress(SyntaxError):
        for block in (
            it for node in ast.walk(ast.parse(source)) for _, it in ast.iter_fields(node) if type(it) is list
        ):
            for at, statement in ((at, each) for at, each in enumerate(block, 1) if isinstance(each, ast.If)):
                for outcome, body in ((True, statement.body), (False, statement.orelse or block[at : at + 1])):
                    if body and not isinstance(body[-1], ast.Raise):
                        found.append(Branch(file, statement.test, outcome, _lines_of(body[0])))
    return found


def _lines_of(node: ast.expr | ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _numbers_in(node: ast.AST, frame: FrameType) -> Iterator[int]:
    if isinstance(node, ast.expr) and all(isinstance(each, _ARITHMETIC) for each in ast.walk(node)):
        values = frame.f_globals | dict(frame.f_locals)
        with contextlib.suppress(NameError, ArithmeticError, TypeError, ValueError):
            if type(n := eval(ast.unparse(node), {k: it for k, it in values.items() if type(it) is int})) is int:
                yield n
    for part in ast.iter_child_nodes(node):
        yield from _numbers_in(part, frame)
