"""Lifting parts of an op out of its case module, as code that needs nothing of the suite's."""

import ast
import copy
import functools
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any


class NotLiftableError(Exception):
    """The case module is not written in a way that can be copied from."""


class Excerpt:
    """Collects definitions, each after those that it uses."""

    def __init__(self, case_file: Path, store_name: str, settings: Mapping[str, Any]) -> None:
        self.case_file, self._plain = case_file, _Plain(store_name, settings)
        self.imports: dict[str, None] = {}
        self.definitions: dict[str, None] = {}
        self._visited: set[tuple[Path, str]] = set()
        definition = _top_level(case_file).get("OP")
        if not isinstance(definition, ast.Assign | ast.AnnAssign) or not isinstance(definition.value, ast.Call):
            raise NotLiftableError("OP is not assigned an Op(...)")
        self._fields = {keyword.arg: keyword.value for keyword in definition.value.keywords}

    def has(self, field: str) -> bool:
        return field in self._fields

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
            self.name(value.id, self.case_file)
            return value.id
        name = "check" if key else field
        code = f"{name} = {ast.unparse(value)}"
        if isinstance(value, ast.Lambda):
            code = f"def {name}({ast.unparse(value.args)}): return {ast.unparse(value.body)}"
        self._include(ast.parse(code).body[0], self.case_file)
        return name

    def name(self, name: str, file: Path) -> None:
        """Include whatever `name` means at the top level of `file`."""
        statement = _top_level(file).get(name)
        if statement is None or (file, name) in self._visited:
            return
        self._visited.add((file, name))
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            self._include(statement, file)
        elif isinstance(statement, ast.ImportFrom) and statement.level:
            if statement.names[0].asname or not statement.module:
                raise NotLiftableError(f"{name} is imported under another name, or is a module")
            self.name(name, file.parents[statement.level - 1] / f"{statement.module.replace('.', '/')}.py")
        elif ast.unparse(statement).split()[1].partition(".")[0] == "conformance":
            raise NotLiftableError(f"it needs {name} from the suite")
        else:
            self.imports[ast.unparse(statement)] = None

    def _include(self, statement: ast.stmt, file: Path) -> None:
        plain = ast.fix_missing_locations(self._plain.visit(copy.deepcopy(statement)))
        for node in ast.walk(plain):
            if isinstance(node, ast.Name):
                self.name(node.id, file)
        self.definitions[ast.unparse(plain)] = None


class _Plain(ast.NodeTransformer):
    """Removes annotations, `Operand(...)` wrappers, the store, and the branches that this profile does not take."""

    def __init__(self, store_name: str, settings: Mapping[str, Any]) -> None:
        self.store_name, self.profile = store_name, SimpleNamespace(**settings)

    def visit_If(self, node: ast.If) -> Any:
        self.generic_visit(node)
        holds = self._holds(node.test)
        return node if holds is None else node.body if holds else node.orelse

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        return self.visit_If(node)  # type: ignore[arg-type]

    def generic_visit(self, node: ast.AST) -> ast.AST:
        super().generic_visit(node)
        if getattr(node, "body", None) == []:
            node.body = [ast.Pass()]  # type: ignore[attr-defined]
        return node

    def _holds(self, test: ast.expr) -> bool | None:
        """The value of a condition that reads only the profile's settings."""
        if any(isinstance(node, ast.Call) for node in ast.walk(test)) or "p." not in ast.unparse(test):
            return None
        try:
            return bool(eval(ast.unparse(test), {"__builtins__": {}, "p": self.profile}))
        except (NameError, AttributeError, TypeError):
            return None

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        callee = ast.unparse(node.func).split(".")
        if callee[0] == self.store_name or callee[-1] == "Operand":
            return node.args[0] if node.args else next(each.value for each in node.keywords if each.arg == "value")
        node.args = [each for each in node.args if ast.unparse(each) != self.store_name]
        node.keywords = [each for each in node.keywords if ast.unparse(each.value) != self.store_name]
        return node

    def visit_arguments(self, node: ast.arguments) -> ast.AST:
        node.args = [each for each in node.args if each.arg != self.store_name]
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        return self.generic_visit(ast.Assign([node.target], node.value) if node.value else node)


@functools.cache
def _top_level(file: Path) -> dict[str, ast.stmt]:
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
