"""Reading and writing result files."""

import contextlib
import gzip
import json
import os
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from pydantic import ValidationError

from conformance.errors import UsageError, WriteError
from conformance.results.migration import migrate
from conformance.results.model import FORMAT, CellResult, Results
from conformance.results.privacy import anonymous

RESULTS = "results.json"
PREVIOUS = "results.previous.json"
LARGEST = 256 << 20  # bytes, uncompressed; parsing takes many times as much memory


def results_file(path: Path) -> Path:
    return path / RESULTS if path.is_dir() else path


def read_results(path: Path) -> Results:
    path = results_file(path)
    try:
        data = json.loads(_content(path))
    except (ValueError, RecursionError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UsageError(f"{path}: not JSON, or cut short: {error}") from None
    except OSError as error:
        if path.name == RESULTS and not path.exists() and (earlier := path.with_name(PREVIOUS)).exists():
            raise UsageError(f"{path}: the latest run wrote no results; those before it are in {earlier}") from None
        raise UsageError(f"{path}: cannot read it: {error.strerror}") from None
    if not isinstance(data, dict) or type(data.get("format")) is not int or data["format"] < 1:
        raise UsageError(f"{path}: not a results file: it has no 'format' number")
    if data["format"] > FORMAT:
        raise UsageError(
            f"{path}: it has the newer format {data['format']}, and this release reads {FORMAT}; upgrade to read it"
        )
    with contextlib.suppress(AttributeError, KeyError, TypeError):  # validation says what is malformed
        migrate(data)
    try:
        results = Results.model_validate(data)
    except ValidationError as invalid:
        first = invalid.errors()[0]
        raise UsageError(f"{path}: not a results file: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    for cell_id, count in Counter(cell.id for cell in results.cells).most_common(1):
        if count > 1:
            raise UsageError(f"{path}: not a results file: it has the cell {cell_id!r} {count} times")
    return results


def _content(path: Path) -> bytes:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        content = file.read(LARGEST + 1)
    if len(content) > LARGEST:
        raise UsageError(f"{path}: it holds over {LARGEST >> 20} MiB, the limit for results; split the matrix by --op")
    return content


def gather_scripts(results: Results, folder: Path) -> Results:
    """In place: take in the repro scripts that lie beside the results, fit to publish."""
    for name in (cell.repro for cell in results.cells if cell.repro and cell.repro not in results.scripts):
        with contextlib.suppress(OSError, ValueError):
            # A results file from elsewhere must not get another file of this machine's published.
            if (path := (folder / name).resolve()).parent == folder.resolve() / "repro":
                results.scripts[name] = anonymous(path.read_text(encoding="utf-8"))
    return results


def write_results(results: Results, path: Path, lines: Iterable[str] | None = None) -> None:
    """One cell per line, which keeps diffs readable. `lines` are the cells, if they are serialised already."""
    head = json.dumps(results.model_dump(exclude={"cells"})).removesuffix("}")
    cells = ",\n".join(map(cell_line, results.cells) if lines is None else lines)
    text = f'{head}, "cells": [\n{cells}\n]}}\n'
    write_atomically(path, gzip.compress(text.encode(), mtime=0) if path.suffix == ".gz" else text)


def cell_line(cell: CellResult) -> str:
    return json.dumps(cell.model_dump(), separators=(",", ":"), allow_nan=False)


def require_writable(folder: Path) -> None:
    """Find out before a long run, not after it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"--out: cannot write to the folder {folder}: {error.strerror}") from None


def write_atomically(path: Path, content: str | bytes) -> None:
    """A file that already holds `content` is left alone."""
    content = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    draft = path.parent / f".{path.name}.{os.getpid()}"
    try:
        if path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # some file systems report a full disk only here
        with contextlib.suppress(FileNotFoundError):
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
