"""A matrix, a kernel wrapper and a workflow, for one op."""

from pathlib import Path
from typing import Any

import yaml

from conformance.errors import UsageError, unknown
from conformance.starter.requirement import git_requirement, own_wheel
from conformance.templating import templates_of

WRAPPER = "conformance_kernels.py"


def starter_files(op: str) -> dict[str, bytes]:
    wrappers = yaml.safe_load(Path(__file__).with_name("wrappers.yaml").read_bytes())
    if op not in wrappers:
        raise UsageError(f"--op: {unknown('op', op, wrappers)}")
    files = {}
    if (requirement := git_requirement()) is None:
        name, wheel = own_wheel()
        requirement, files[f".github/{name}"] = f"./.github/{name}", wheel
    wrapper: dict[str, Any] = {"base": None, "supports": None, **wrappers[op]}
    wrapper["body"] = wrapper["body"].replace("{base}", str(wrapper["base"]))
    values = {**wrapper, "op": op, "name": wrapper["base"] or op, "wrapper_file": WRAPPER, "requirement": requirement}
    templates = templates_of("conformance.starter")
    sources = {
        "matrix.yaml": "matrix.yaml",
        WRAPPER: "wrapper.py",
        "known_issues.yaml": "known_issues.yaml",
        ".github/workflows/conformance.yml": "workflow.yml",
    }
    return {
        path: templates.get_template(f"{name}.jinja").render(values).encode() for path, name in sources.items()
    } | files
