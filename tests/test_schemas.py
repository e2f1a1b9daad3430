import json

import pytest
import yaml
from jsonschema import Draft202012Validator

from conformance import cases
from conformance.errors import UsageError
from conformance.matrix.document import Document
from conformance.matrix.schema import MatrixFile
from conformance.schemas import schemas

from .support import ROOT

pytestmark = pytest.mark.quick


def validator(name):
    return Draft202012Validator(json.loads((ROOT / f"schemas/{name}.schema.json").read_text()))


@pytest.mark.parametrize(("name", "current"), schemas().items(), ids=list(schemas()))
def test_the_published_schemas_have_todays_fields(name, current):
    """After a change, run `python -m conformance.schemas schemas`."""

    def fields(schema):
        return {title: list(each.get("properties", ())) for title, each in (schema["$defs"] | {"": schema}).items()}

    Draft202012Validator.check_schema(validator(name).schema)
    assert fields(validator(name).schema) == fields(current)


def test_real_files_are_valid():
    results = json.loads((ROOT / "tests/fixtures/results-format-1.json").read_text())
    validator("results").validate(results)
    assert not validator("results").is_valid(results | {"format": 2})
    for path in cases.KNOWN_ISSUES:
        validator("known_issues").validate(yaml.safe_load(path.read_text()))
    for path in (ROOT / "matrix.yaml", ROOT / "docs/examples/matrix.yaml"):
        validator("matrix").validate(yaml.safe_load(path.read_text()))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "{dtypes: Torch.BFloat16 + float, autocast: [none, off, HALF], world_sizes: '2', devices: CPU}",
        "kernels: [torch, {name: a, op: lstm, target: 'a:b', env: {A: 1}, supports: {sizes: {steps: '4'}}}]",
        "exclude: {op: lstm}",
        "dtypes: fp8",
        "dtypes: []",
        "dtype: fp16",
        "autocast: fp32",
        "world_sizes: 0",
        "kernels: [{op: lstm}]",
    ],
)
def test_the_matrix_schema_agrees_with_the_loader(text):
    try:
        loads = bool(Document.parse("matrix", text).validate(MatrixFile, empty={}))
    except UsageError:
        loads = False
    assert validator("matrix").is_valid(yaml.safe_load(text)) == loads
