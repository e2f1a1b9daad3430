"""Reading and writing result files."""

import json
import os
import tempfile
from pathlib import Path

from pydantic import ValidationError

from conformance.errors import UsageError
from conformance.results.model import FORMAT, Results


def read_results(path: Path) -> Results:
    if path.is_dir():
        path = path / "results.json"
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"{path}: cannot read it: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"{path}: not JSON, or cut short: {error}") from None
    if not isinstance(data, dict) or not isinstance(data.get("format"), int):
        raise UsageError(f"{path}: not a results file: it has no 'format' number")
    if data["format"] != FORMAT:
        raise UsageError(f"{path}: it has format {data['format']} and this release reads {FORMAT}; upgrade to read it")
    try:
        return Results.model_validate(data)
    except ValidationError as invalid:
        first = invalid.errors()[0]
        raise UsageError(f"{path}: not a results file: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def write_results(results: Results, path: Path) -> None:
    """One cell per line, which keeps the file small and its diffs readable."""
    head = json.dumps(results.model_dump(exclude={"cells"})).removesuffix("}")
    cells = ",\n".join(json.dumps(cell.model_dump(), separators=(",", ":"), allow_nan=False) for cell in results.cells)
    write_atomically(path, f'{head}, "cells": [\n{cells}\n]}}\n')


def require_writable(folder: Path) -> None:
    """Find out before a long run, not after it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"--out: cannot write to the folder {folder}: {error.strerror}") from None


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)
