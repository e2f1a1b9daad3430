"""A matrix, a kernel wrapper and a workflow, for one op."""

from pathlib import Path

import yaml

from conformance.matrix.load import op_source
from conformance.starter.requirement import git_requirement, own_wheel
from conformance.templating import templates_of

WRAPPER = "conformance_kernels.py"


def starter_files(op_entry: str) -> dict[str, bytes]:
    op, source = op_source(op_entry, Path.cwd(), "--op")
    # These import torch.
    from conformance.loading import load_op
    from conformance.starter.plain import PlainWrapper
    from conformance.starter.wrapper import Wrapper

    loaded, wheels = load_op(source), {}
    wrapper = PlainWrapper(op, source, loaded) if loaded.plain is not None else Wrapper(op, source)
    if (requirement := git_requirement()) is None:
        name, wheel = own_wheel()
        requirement, wheels[f".github/{name}"] = f"./.github/{name}", wheel
    templates = templates_of("conformance.starter")
    templates.filters["yaml"] = lambda text: yaml.safe_dump([text], default_flow_style=True).strip()[1:-1]
    values = {"op": op, "op_entry": op_entry, "wrapper": wrapper, "wrapper_file": WRAPPER, "requirement": requirement}
    texts = {
        "matrix.yaml": templates.get_template("matrix.yaml.jinja").render(values),
        WRAPPER: wrapper.code(),
        "known_issues.yaml": templates.get_template("known_issues.yaml.jinja").render(),
        ".github/workflows/conformance.yml": templates.get_template("workflow.yml.jinja").render(values),
    }
    return {path: text.encode() for path, text in texts.items()} | wheels
