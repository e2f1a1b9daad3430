"""Cutting code down to what one case needs."""

import ast
import re
from collections.abc import Mapping
from typing import Any


def literal(value: object) -> ast.expr:
    text = getattr(value, "__name__", None) if callable(value) else None
    return ast.parse(text or re.sub(r"^(-?inf|nan)$", r"float('\1')", repr(value)), mode="eval").body


class Simplifier(ast.NodeTransformer):
    """Removes annotations, docstrings, and the branches that the `known` objects' attributes rule out.

    The names in `dropped` are taken out of signatures and calls, and a call of one stands for its argument. With
    `inline`, a known attribute gives way to its value. `renamed` maps other names.
    """

    def __init__(
        self,
        known: Mapping[str, Any],
        dropped: tuple[str, ...],
        *,
        inline: bool = False,
        renamed: Mapping[str, str] | None = None,
    ) -> None:
        self.known, self.dropped, self.inline, self.renamed = known, dropped, inline, renamed or {}

    def visit_If(self, node: ast.If | ast.IfExp) -> Any:
        test = self._reduced(node.test)
        if not isinstance(test, bool):
            node.test = test
            return self.generic_visit(node)
        taken = node.body if test else node.orelse
        return self.visit(taken) if isinstance(taken, ast.expr) else self.generic_visit(ast.Module(taken, [])).body

    visit_IfExp = visit_If

    def generic_visit(self, node: Any) -> Any:
        super().generic_visit(node)
        if getattr(node, "body", None) == [] and not isinstance(node, ast.Module):
            node.body = [ast.Pass()]
        return node

    def _reduced(self, test: ast.expr) -> ast.expr | bool:
        """A condition's value if it reads only what is known, or else what is left of it."""
        if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
            parts = [self._reduced(part) for part in test.values]
            left = [part for part in parts if not isinstance(part, bool)]
            if False in parts or not left:
                return False not in parts
            return left[0] if len(left) == 1 else ast.BoolOp(test.op, left)
        names = {node.id for node in ast.walk(test) if isinstance(node, ast.Name)}
        if not names & self.known.keys():
            return test
        try:
            return bool(eval(ast.unparse(test), {"__builtins__": {"len": len}, **self.known}))
        except (NameError, AttributeError, TypeError):
            return test

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        owner = self.known.get(ast.unparse(node.value)) if self.inline else None
        return literal(getattr(owner, node.attr)) if hasattr(owner, node.attr) else self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        self.generic_visit(node)
        if self.inline and isinstance(node.value, ast.Tuple | ast.List):
            return node.value.elts[ast.literal_eval(node.slice)]
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Name(self.renamed.get(node.id, node.id), node.ctx)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        callee = ast.unparse(node.func).split(".")
        if callee[0] in self.dropped or callee[-1] == "Operand":
            return node.args[0] if node.args else next(each.value for each in node.keywords if each.arg == "value")
        node.args = [each for each in node.args if ast.unparse(each) not in self.dropped]
        node.keywords = [each for each in node.keywords if ast.unparse(each.value) not in self.dropped]
        return node

    def visit_arguments(self, node: ast.arguments) -> Any:
        node.args = [each for each in node.args if each.arg not in self.dropped]
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        node.returns = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if node.value is None:  # an op file's dataclass needs it
            return None if self.inline else node
        return self.generic_visit(ast.Assign([node.target], node.value))
