"""Lifting functions out of an op file or out of the suite, as code that stands alone."""

import ast
import copy
import functools
import inspect
import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from conformance import cases
from conformance.oracle.problem import draw_operands
from conformance.oracle.reference import takes_store
from conformance.repro.simplify import Simplifier
from conformance.spec.op import Op
from conformance.spec.profiles import Limits

_SUITE = Path(__file__).parents[1]


class NotLiftableError(Exception):
    """The op file is not written in a way that can be copied from."""


class Excerpt:
    """Collects definitions, each after those that it uses."""

    def __init__(self, simplifier: Simplifier, provided: Iterable[str] = ()) -> None:
        self.simplifier, self._provided = simplifier, {*provided, *simplifier.renamed.values()}
        self.imports: dict[str, None] = {}
        self.definitions: dict[str, None] = {}
        self._visited: set[tuple[Path, str]] = set()

    def name(self, name: str, file: Path) -> None:
        """Include whatever `name` means at the top level of `file`."""
        statement = top_level(file).get(name)
        if statement is None or name in self._provided or (file, name) in self._visited:
            return
        self._visited.add((file, name))
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            self.define(self.simplified(statement, file))
        elif isinstance(statement, ast.ImportFrom) and statement.level:
            if statement.names[0].asname or not statement.module:
                raise NotLiftableError(f"{name} is imported under another name, or is a module")
            self.name(name, file.parents[statement.level - 1] / f"{statement.module.replace('.', '/')}.py")
        elif (module := ast.unparse(statement).split()[1].split("."))[0] == _SUITE.name:
            self._from_the_suite(name, _SUITE.joinpath(*module[1:]).with_suffix(".py"))
        else:
            self.imports[ast.unparse(statement).replace(f" {name} as {name}", f" {name}")] = None

    def simplified(self, statement: ast.stmt, file: Path) -> Any:
        """A copy of `statement`, with all that it uses included."""
        plain = self.simplifier.visit(_copy_of(statement))
        if isinstance(plain, ast.FunctionDef):
            self._inline_last_call(plain, file)
        local = {node.arg for node in ast.walk(plain) if isinstance(node, ast.arg)}
        for node in ast.walk(plain):
            if isinstance(node, ast.Name) and node.id not in local:
                self.name(node.id, file)
        return ast.fix_missing_locations(plain)

    def define(self, statement: ast.stmt) -> None:
        self.definitions["\n".join(filter(None, ast.unparse(statement).splitlines()))] = None

    def _from_the_suite(self, name: str, file: Path) -> None:
        self.name(name, file)

    def _inline_last_call(self, function: ast.FunctionDef, file: Path) -> None:
        """`return helper(a, b)` gives way to the helper's body, if that names its parameters `a` and `b` too."""
        match function.body[-1]:
            case ast.Return(ast.Call(ast.Name(name), arguments, [])) if self.simplifier.inline:
                helper = top_level(file).get(name)
                if isinstance(helper, ast.FunctionDef) and [*map(ast.unparse, arguments)] == [
                    a.arg for a in helper.args.args
                ]:
                    function.body[-1:] = self.simplifier.visit(_copy_of(helper)).body
                    self._inline_last_call(function, file)


class OpExcerpt(Excerpt):
    """Of an op file, without its `store` marks, and with only the branches that a profile's `settings` take."""

    def __init__(self, op: Op, file: Path, settings: Mapping[str, Any]) -> None:
        definition = top_level(file).get("OP")
        if not isinstance(definition, ast.Assign | ast.AnnAssign) or not isinstance(definition.value, ast.Call):
            raise NotLiftableError("OP is not assigned an Op(...)")
        operands = draw_operands(op, Limits().fit(op, op.profiles[0]), seed=0)
        store = list(inspect.signature(op.reference).parameters)[1:2] if takes_store(op, operands) else []
        super().__init__(Simplifier({"p": SimpleNamespace(**settings)}, dropped=tuple(store)))
        self.file = file
        self._fields = {keyword.arg: keyword.value for keyword in definition.value.keywords}

    def field(self, field: str, key: str | None = None) -> str:
        """Include one of the Op's functions, or an entry of its `checks`, and return the name to call it by."""
        value = self._fields.get(field)
        if key is not None and isinstance(value, ast.Dict):
            entries = zip(value.keys, value.values, strict=True)
            value = next((each for name, each in entries if isinstance(name, ast.Constant) and name.value == key), None)
        elif key is not None and value is not None:
            value = ast.Subscript(value, ast.Constant(key))
        if value is None:
            raise NotLiftableError(f"Op(...) does not name its {field}")
        if isinstance(value, ast.Name):
            self.name(value.id, self.file)
            return value.id
        name = "check" if key else field
        code = f"{name} = {ast.unparse(value)}"
        if isinstance(value, ast.Lambda):
            code = f"def {name}({ast.unparse(value.args)}): return {ast.unparse(value.body)}"
        self.define(self.simplified(ast.parse(code).body[0], self.file))
        return name

    def name(self, name: str, file: Path) -> None:
        if name in self.simplifier.dropped:  # it is handed on under another name, and not called
            self.definitions[f"def {name}(value, *_, **__):\n    return value"] = None
        else:
            super().name(name, file)

    def import_lines(self) -> list[str]:
        lines = [line for line in self.imports if line != "import torch"]
        if lines and self.file.parent != cases.FOLDER:  # they may be of its neighbours
            lines.insert(0, f"sys.path.insert(0, {str(self.file.parent)!r})")
        return lines

    def _from_the_suite(self, name: str, file: Path) -> None:
        raise NotLiftableError(f"it needs {name} from the suite")


def _copy_of(statement: ast.stmt) -> Any:
    return pickle.loads(pickle.dumps(statement))  # many times quicker than deepcopy


@functools.cache
def top_level(file: Path) -> dict[str, ast.stmt]:
    """Each top-level name, with the statement that binds it. An import is cut down to that one name."""
    try:
        body = ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError, ValueError) as error:
        raise NotLiftableError(str(error)) from None
    bound: dict[str, ast.stmt] = {}
    for statement in body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            bound[statement.name] = statement
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                single = copy.copy(statement)
                single.names = [alias]
                bound[alias.asname or alias.name.partition(".")[0]] = single
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            names = [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
            bound |= dict.fromkeys(names, statement)
    return bound
