"""Write the generated parts of the docs from the code: python scripts/reference.py

A part lies between `<!-- generated: KIND ARGUMENTS -->` and `<!-- end -->`. A link whose title names a number of the
policy gets that number as its text.
"""

# ruff: noqa: SLF001 - neither parser has a public list of its options

import argparse
import ast
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, get_type_hints

import pytest

import amp_conformance_plugin
from conformance import cases
from conformance.checking import checks
from conformance.checking.remedies import Symptoms, remedies
from conformance.cli.arguments import build_parser
from conformance.loading import import_source, load_kernel, load_op
from conformance.matrix.catalog import catalog
from conformance.matrix.load import op_source
from conformance.oracle.problem import has_b_operand, side
from conformance.report.escape import markdown_table
from conformance.spec import policy
from conformance.starter.interface import Interface
from conformance.training.plan import TRAINING_RECIPES

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").rglob("*.md"))
_PART = re.compile(r"(<!-- generated: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
_FIGURE = re.compile(r'\[[^]]*\](\([\w./]*policy\.md "(\w+)"\))')
_LABELLED = re.compile(r"^(\w+(?:, \w+)*): (.*(?:\n    .*)*)\n?", re.MULTILINE)


def code(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def sentence(text: str) -> str:
    text = " ".join(text.split()).replace("|", r"\|")
    is_a_name = "." in text.partition(" ")[0].rstrip(".")
    return text and (text if is_a_name else text[0].upper() + text[1:]) + "." * (text[-1] != ".")


def definition(module: str, name: str) -> tuple[Any, list[str]]:
    """Its syntax tree, and the lines of its file."""
    source = (ROOT / "conformance" / f"{module}.py").read_text(encoding="utf-8")
    for node in ast.parse(source).body:
        if name == (ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "name", None)):
            return node, source.splitlines()
    raise LookupError(f"{module} does not define {name}")


def comment(node: ast.stmt | ast.expr, lines: list[str]) -> str:
    """The one at the end of its line, or else those above it."""
    above = itertools.takewhile(lambda line: line.lstrip().startswith("#"), reversed(lines[: node.lineno - 1]))
    return sentence(lines[node.lineno - 1].partition("  # ")[2] or " ".join(it.lstrip("# ") for it in [*above][::-1]))


def members(node: Any, lines: list[str]) -> Iterator[list[str]]:
    for each in getattr(node, "body", ()) if isinstance(node, ast.ClassDef) else ():
        if isinstance(each, ast.AnnAssign) and not re.match(r"_|\w+: SkipJsonSchema", ast.unparse(each)):
            kind = re.sub(r"Annotated\[(\w+),.*", r"\1…", ast.unparse(each.annotation)).replace("|", r"\|")
            yield [code([ast.unparse(each.target)]), code([kind]), comment(each, lines)]
        elif isinstance(each, ast.FunctionDef) and not re.match(r"_(?!_call__)|once$", each.name):
            is_property = "property" in map(ast.unparse, each.decorator_list)
            call = each.name + ("" if is_property else f"({ast.unparse(each.args).removeprefix('self').lstrip(', ')})")
            yield [code([call.replace("|", r"\|")]), "method", sentence(ast.get_docstring(each) or "")]


def described(module: str, *names: str, methods: bool = False, types: bool = True) -> Iterator[str]:
    """Classes or functions: their docstrings, in which `name: text` becomes a row, and their fields."""
    for name in names:
        node, lines = definition(module, name)
        text = ast.get_docstring(node) or ""
        yield from filter(None, [f"### {name.lstrip('_')}", _LABELLED.sub("", text).strip()])
        if labelled := [[code(keys.split(", ")), sentence(what)] for keys, what in _LABELLED.findall(text)]:
            yield markdown_table(labelled, ["Name", "Meaning"])
        elif rows := [row for row in members(node, lines) if (row[1] == "method") == methods]:
            if not types and (plain := [name for name, _, meaning in rows if not meaning]):
                rows = [[", ".join(plain), "", "As their names say."], *(row for row in rows if row[2])]
            columns = (0, 1, 2) if types and not methods else (0, 2)
            head, *rows = ([row[at] for at in columns] for row in [["Name", "Type", "Meaning"], *rows])
            yield markdown_table(rows, head)


def listed(module: str, *names: str) -> Iterator[str]:
    """The values of Literals, or the keys of dicts."""
    rows = [
        [code([each.value]), comment(each, lines)]
        for node, lines in (definition(module, name) for name in names)
        for each in getattr(node.value, "keys", None) or node.value.slice.elts
    ]
    has_meanings = any(meaning for _, meaning in rows)
    yield markdown_table(rows, ["Name", "Meaning"]) if has_meanings else ", ".join(name for name, _ in rows)


def commands() -> Iterator[str]:
    (subcommands,) = (each for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction))
    yield markdown_table(
        [[code([it.dest]), sentence(str(it.help))] for it in subcommands._choices_actions], ["Command", "Does"]
    )
    users: dict[tuple[str, str], list[str]] = {}
    for name, parser in subcommands.choices.items():
        for group in parser._action_groups:
            for each in (each for each in group._group_actions if each.dest != "help"):
                value = "" if each.nargs == 0 else each.metavar or each.dest.upper()
                meaning = f"a filter. {group.description}" if group.description else each.help % vars(each)
                users.setdefault((" ".join([*each.option_strings, value]).strip(), meaning), []).append(name)
    rows = [[code([flag]), ", ".join(names), sentence(meaning)] for (flag, meaning), names in sorted(users.items())]
    yield markdown_table(rows, ["Argument", "Commands", "Meaning"])


def pytest_options() -> Iterator[str]:
    amp_conformance_plugin.pytest_addoption(parser := pytest.Parser(_ispytest=True))
    flags = {
        f"{it.names()[0]} {it.attrs()['metavar']}": it.attrs()["help"] for it in parser.getgroup("conformance").options
    }
    keys = {
        f"{name} (ini)": about + f" (default: {usual})" * bool(usual)
        for name, (about, _, usual) in parser._inidict.items()
    }
    yield markdown_table(
        [[code([name]), sentence(about)] for name, about in (flags | keys).items()], ["Option", "Meaning"]
    )


def ops() -> Iterator[str]:
    for name in cases.op_names():
        _, source = op_source(name, Path.cwd(), name)
        op = load_op(source)
        interface = Interface(op, load_kernel(None, op) if op.stock else None)
        in_b = [(key, it.role) for each in interface.operands for key, it in each.items() if side(it) == "B"]
        b_tensors = dict.fromkeys(f"{role}s" if role in ("parameter", "buffer") else f"`{key}`" for key, role in in_b)
        longest = {size: f" (up to {each[1]:,})" for size, each in (op.size_ranges or {}).items()}
        facts = {
            "Function": op.call_function and code([interface.function.in_brief()]),
            "Class": op.build_module and code([interface.constructor.in_brief()]),
            "B tensors": ", ".join(b_tensors) * has_b_operand(op),
            "Sizes": ", ".join(f"`{size}`{longest.get(size, '')}" for size in op.sizes),
            "Options": code(op.options),
            "Profiles": ", ".join(each.name for each in op.profiles),
            "Autocast": ", ".join(f"{it} {op.dtypes.policy_on(it)}" for it in ("cpu", "cuda", "xla", "mps")),
            **{f"Check `{check}`": sentence(inspect.getdoc(judge) or "") for check, judge in op.checks.items()},
            **{f"Bench, {size}": ", ".join(f"{k} {v}" for k, v in it.items()) for size, it in op.bench_sizes.items()},
        }
        yield from (f"### {name}", inspect.getdoc(import_source(source)) or "")
        yield "\n".join(f"- {label}: {fact}" for label, fact in facts.items() if fact)


def kernels() -> Iterator[str]:
    for name in dict.fromkeys(each.name for each in catalog()):
        first, *_ = entries = [each for each in catalog() if each.name == name]
        yield f"### `{name}`" + " (slow)" * first.slow
        yield from [f"Install it with `{first.install}`."] * bool(first.install)
        rows = []
        for entry in entries:
            limits = entry.supports.model_dump(exclude_defaults=True) | {"products": entry.products}
            rows.append(
                [
                    str(entry.op),
                    "; ".join(f"{key}: {it}" for key, it in limits.items() if it is not None).replace("'", ""),
                ]
            )
        yield markdown_table(rows, ["Op", "Limits"])


def workarounds() -> Iterator[str]:
    every = dict.fromkeys(("autocast", "half", "mixed", "is_module", "has_parameters", "has_buffers", "is_loss"), True)
    tried = (remedies(Symptoms(failed=checks.BUILT_IN, device="cpu", is_optimizer=it, **every)) for it in (False, True))
    rows = [[code([each.name]), sentence(each.description)] for each in itertools.chain(*tried)]
    yield markdown_table(rows, ["Name", "The kernel passes"])


def recipes() -> Iterator[str]:
    yield markdown_table(
        [[code([name]), sentence(it.description)] for name, it in TRAINING_RECIPES.items()], ["Recipe", "Is"]
    )


def policy_table() -> Iterator[str]:
    hints = get_type_hints(policy, include_extras=True)
    rows = [[name, f"{getattr(policy, name):,}", f"{hint.__metadata__[0]}."] for name, hint in hints.items()]
    yield markdown_table(rows, ["Name", "Value", "Meaning"])


KINDS: dict[str, Callable[..., Iterator[str]]] = {
    "fields": described,
    "keys": functools.partial(described, types=False),
    "methods": functools.partial(described, methods=True),
    "values": listed,
    "commands": commands,
    "pytest": pytest_options,
    "ops": ops,
    "kernels": kernels,
    "workarounds": workarounds,
    "recipes": recipes,
    "policy": policy_table,
}


def rewritten(page: str) -> str:
    def part(old: re.Match[str]) -> str:
        kind, *arguments = old[2].split()
        return "".join([old[1], *(f"\n{block}\n" for block in KINDS[kind](*arguments)), "\n", old[3]])

    return _PART.sub(part, _FIGURE.sub(lambda link: f"[{getattr(policy, link[2]):,}]{link[1]}", page))


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(rewritten(path.read_text(encoding="utf-8")), encoding="utf-8")
