"""The JSON Schemas of the files that the suite reads. `python -m conformance.schemas DIR` writes them."""

import json
import sys
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from conformance.matrix.known_issues import Entry
from conformance.matrix.schema import MatrixFile
from conformance.results.model import FORMAT, CellResult, Results


def schemas() -> dict[str, dict[str, Any]]:
    kinds: dict[str, Any] = {"matrix": MatrixFile | None, "known_issues": list[Entry] | None, "results": Results}
    made = {
        name: {
            "$schema": "https://json-schema.org/draft/2020-12/schema",
            **TypeAdapter(kind).json_schema(mode="serialization" if kind is Results else "validation"),
        }
        for name, kind in kinds.items()
    }
    cell = made["results"]["$defs"]["CellResult"]
    cell["required"] = [name for name in cell["required"] if name not in CellResult.model_computed_fields]
    made["results"]["properties"]["format"]["const"] = FORMAT
    return made


if __name__ == "__main__":
    for name, schema in schemas().items():
        Path(sys.argv[1], f"{name}.schema.json").write_text(json.dumps(schema, indent=1) + "\n")
