"""A stand-alone script that shows one failure of a cell."""

import functools
import hashlib
import re
import textwrap
from collections import defaultdict
from pathlib import Path

from jinja2 import Environment

from conformance import cases
from conformance.advice.excerpt import Excerpt
from conformance.advice.facts import Facts
from conformance.matrix.axes import processes
from conformance.report.diagnosis import title
from conformance.results.model import CellResult, Failure
from conformance.templating import templates_of
from conformance.workers.launcher import Env

FOLDER = "repro"
_SIGNATURE = "# Exits with 1 while the fault is there, and with 0 once it is fixed."
_LAYOUTS = Path(__file__).parents[1] / "checks" / "strided.py"
_LONGEST_NAME = 150


def failure_to_show(cell: CellResult) -> Failure:
    """A crash, else the worst failure of the first failing check; unexpected ones before known ones."""
    order = list(cell.checks)
    _, failure = min(
        cell.failures(),
        key=lambda each: (
            not each[1].fatal,
            each[1].known is not None,
            each[1].profile is None,
            order.index(each[0]),
            -cell.budget_used(*each),
        ),
    )
    return failure


def repro_path(cell_id: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_+-]", "_", cell_id)[:_LONGEST_NAME]
    return (
        f"{FOLDER}/{name}.py"
        if name == cell_id
        else f"{FOLDER}/{name}-{hashlib.sha256(cell_id.encode()).hexdigest()[:8]}.py"
    )


def remove_old_repros(out: Path, keep: set[str]) -> None:
    """Only those that the suite wrote."""
    for path in (out / FOLDER).glob("*.py"):
        if f"{FOLDER}/{path.name}" not in keep and path.read_bytes().startswith(_SIGNATURE.encode()):
            path.unlink()


def render_repro(cell: CellResult, failure: Failure, facts: Facts, env: Env, timeout: float) -> str:
    """Raises NotLiftableError for a case module that cannot be copied from."""
    recipe = defaultdict(lambda: None, failure.recipe)
    excerpt = Excerpt(Path(facts.case_file), facts.store_name, facts.settings)
    fields = ["inputs", *(["build_module", "call_module"] if facts.is_module else ["call_function"])]
    if recipe["look_at"] == "values":
        fields += ["reference", "recover"]
    optional = ("call_module", "recover")
    names = {field: excerpt.field(field) for field in fields if field not in optional or excerpt.has(field)}
    if recipe["own_check"]:
        names["check"] = excerpt.field("checks", recipe["own_check"])
    if recipe["layout"]:
        excerpt.name(recipe["layout"], _LAYOUTS)
    definitions = "\n\n\n".join(excerpt.definitions)
    case_folder = Path(facts.case_file).parent
    imports = [line for line in excerpt.imports if line != "import torch"]
    if imports and case_folder != cases.FOLDER:
        imports.insert(0, f"sys.path.insert(0, {str(case_folder)!r})")
    ranks = processes(cell.device, cell.world_size)
    spmd = ranks < cell.world_size
    script = (
        _templates()
        .get_template("repro.py.jinja")
        .render(
            # Users' text starts on line 3, where Python no longer looks for an encoding.
            header="\n".join([_SIGNATURE, "#", _comment(title(cell)), _comment(failure.message)]),
            cell=cell,
            tensor=failure.tensor,
            returns_no_tensor=failure.message.endswith("not a tensor"),
            rank=failure.rank or 0,
            facts=facts,
            recipe=recipe,
            names=names,
            imports=imports,
            definitions=definitions,
            settings={k: v for k, v in facts.settings.items() if re.search(rf"[.']{k}\b", definitions)},
            ranks=ranks,
            spmd=spmd,
            env=dict(env) | ({"CPU_NUM_DEVICES": str(cell.world_size)} if spmd else {}),
            timeout=timeout if cell.status == "timeout" or ranks > 1 else None,
        )
    )
    return re.sub(r"\n{4,}", "\n\n\n", script)


def _comment(text: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.fill(printable, 118, initial_indent="# ", subsequent_indent="# ")


@functools.cache
def _templates() -> Environment:
    templates = templates_of("conformance.advice")
    templates.filters["repr"] = lambda value: re.sub(r"^(-?inf|nan)$", r"float('\1')", repr(value))
    return templates
