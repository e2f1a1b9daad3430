"""Putting a script together from the op's code, the check's code and the frame in `script`."""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from conformance import cases
from conformance.checking.checks.autotuned import Configured
from conformance.checking.checks.earlier_calls import AfterNan
from conformance.checking.search.calls import Called
from conformance.checking.task import Task
from conformance.checking.variant import Variant
from conformance.loading import import_source, is_installed
from conformance.repro import script
from conformance.repro.case import Case
from conformance.repro.excerpt import Excerpt, NotLiftableError, OpExcerpt, top_level
from conformance.repro.files import heading
from conformance.repro.simplify import Simplifier, literal
from conformance.results.model import CellResult
from conformance.spec.cell import Source

_FRAME = Path(script.__file__)


def repro_script(
    cell: CellResult, kernel: Any, task: Task, op: Source, target: Source | None, env: dict[str, str], timeout: float
) -> str:
    """Raises NotLiftableError for an op file that cannot be copied from, and for a call that only the suite makes."""
    check, failure = cell.failure_to_show()
    problem, variant = task.problem_behind(failure, cell.device), Variant.from_code(failure.variant)
    needs_the_suite = isinstance(variant, Called | AfterNan | Configured) or failure.kind == "overrun"
    if needs_the_suite or "unused_output" in problem.profile.settings:
        raise NotLiftableError
    settings = {**problem.profile.settings, "rerun": problem.profile.rerun}
    own = OpExcerpt(task.op, Path(str(import_source(op).__file__)), settings)
    case = Case(cell, kernel, problem, variant, timeout)

    needed = ["inputs", *(["build_module", "call_module"] if case.is_module else ["call_function"])]
    needed += ["reference", "recover"] if case.bound and not case.reduced else []
    names = {f"op_{field}": own.field(field) for field in needed if getattr(task.op, field)}
    if case.kind == "own_check":
        names["op_checks"] = own.field("checks", check)

    known = {"case": case, "recipe": variant.pose(problem).upstream_recipe, "self": _fields_of(variant)}
    frame = Excerpt(Simplifier(known, dropped=("recipe",), inline=True, renamed=names), script.PROVIDED)
    ending = "\n".join(map(ast.unparse, frame.simplified(top_level(_FRAME)["start"], _FRAME).body))
    if case.spawns:
        ending = f'if __name__ == "__main__":\n{textwrap.indent(ending, "    ")}'
    frame_code, frame.definitions = list(frame.definitions), {}
    variant_code = _variant_class(variant, "\n".join(frame_code), frame) if case.steps or case.poisoned else []

    op_code = "\n".join(own.definitions)
    used = [
        f"{name}={ast.unparse(literal(value))}"
        for name, value in settings.items()
        if re.search(rf"[.']{name}\b", op_code)
    ]
    env = env | ({"CPU_NUM_DEVICES": str(case.world_size)} if case.world_size > case.ranks else {})
    head = [
        heading(cell.title, failure.message),
        *_imports(
            [*frame.imports, "from types import SimpleNamespace", *["import torch_xla"] * (cell.device == "xla")], env
        ),
        *own.import_lines(),
        kernel_import(target or Source(str(task.op.stock), op.folder, "")),
        f"\np = SimpleNamespace({', '.join(used)})",
    ]
    return (
        "\n\n".join(["\n".join(head), *own.definitions, *frame.definitions, *variant_code, *frame_code, ending]) + "\n"
    )


def rerun_script(cell: CellResult, op: Source, arguments: list[str], env: dict[str, str]) -> str:
    """For an op whose code cannot be copied: it has the suite judge the one cell again."""
    axes = {"dtype": cell.dtype, "autocast": cell.autocast, "device": cell.device, "world-size": cell.world_size}
    command = ["-m", "conformance", "check", op.target, *arguments, *(f"--{n}={value}" for n, value in axes.items())]
    lines = [
        heading(cell.title, cell.failure_to_show()[1].message),
        "import os, subprocess, sys, tempfile",
        f"\narguments = {command!r}",
        "with tempfile.TemporaryDirectory() as out:",
        '    command = [sys.executable, *arguments, "--no-advice", "--out", out]',
        f"    sys.exit(subprocess.call(command, cwd={op.folder!r}, env=os.environ | {env!r}))",
    ]
    return "\n".join(lines) + "\n"


def _fields_of(variant: Variant) -> SimpleNamespace:
    return SimpleNamespace(**{field.name: getattr(variant, field.name) for field in fields(variant)})


def _variant_class(variant: Variant, frame_code: str, frame: Excerpt) -> list[str]:
    """The variant's methods that the frame calls, and those that they call, as one class."""
    methods: dict[str, ast.stmt] = {}
    wanted = re.findall(r"\bvariant\.(\w+)\(", frame_code)
    for name in wanted:
        if name not in methods:
            method = getattr(type(variant), name)
            definition = ast.parse(textwrap.dedent(inspect.getsource(method))).body[0]
            methods[name] = frame.simplified(definition, Path(inspect.getfile(method)))
            wanted += re.findall(r"\bself\.(\w+)\(", ast.unparse(methods[name]))
    lines = (line for method in methods.values() for line in ast.unparse(method).splitlines() if line)
    kind = type(variant).__name__
    return ["\n    ".join([f"class {kind}:", *lines]) + f"\nvariant = {kind}()"]


def _imports(lines: Iterable[str], env: Mapping[str, str]) -> list[str]:
    """The standard library's, then the environment that torch is to start in, then torch's."""
    every = {*lines, "import torch", *["import os"] * bool(env)}
    ours = sorted(
        (line for line in every if line.split()[1].startswith("torch")), key=lambda line: (line[0] == "f", line)
    )
    modules = sorted(line.split()[1] for line in every - {*ours} if line.startswith("import"))
    names = sorted(line for line in every - {*ours} if line.startswith("from"))
    return [f"import {', '.join(modules)}", *names, *[f"os.environ.update({env!r})"] * bool(env), *ours]


def kernel_import(source: Source) -> str:
    module, attribute = import_source(source), source.target.rpartition(":")[2]
    file = Path(module.__file__ or "")
    if file.parent == cases.FOLDER / "kernels":  # a built-in wrapper is copied in, so that the suite is not needed
        body = textwrap.indent(f"{file.read_text(encoding='utf-8')}\nreturn {attribute}", "    ")
        return f"\n\ndef wrapper():\n{body}\n\n\nkernel = wrapper()"
    if module.__name__.startswith("_conformance_"):
        first, dot, rest = attribute.partition(".")
        root, lines = file.parent, ["import runpy", f"kernel = runpy.run_path({str(file)!r})[{first!r}]{dot}{rest}"]
    else:
        top = sys.modules[module.__name__.partition(".")[0]]
        root = Path(next(iter(top.__path__)) if hasattr(top, "__path__") else file).parent
        lines = [f"from {module.__name__} import {attribute} as kernel"]
        if "." in attribute:
            lines = [f"import {module.__name__}", f"kernel = {module.__name__}.{attribute}"]
    return "\n".join(lines if is_installed(root.name) else [f"sys.path.insert(0, {str(root)!r})", *lines])
