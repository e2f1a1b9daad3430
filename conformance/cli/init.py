"""`conformance init`."""

import os
from argparse import Namespace
from pathlib import Path

from conformance.cli.arguments import DEFAULT_OUT
from conformance.errors import UsageError
from conformance.results.files import write_atomically
from conformance.starter.files import WRAPPER, starter_files


def execute(arguments: Namespace) -> int:
    files = starter_files(arguments.op)
    if taken := [name for name in files if os.path.lexists(name)]:
        raise UsageError(f"init overwrites nothing, and this folder already has {', '.join(taken)}; move them aside")
    for name, content in files.items():
        write_atomically(Path(name), content)
        print(f"Wrote {name}")
    _keep_out_of_git(f"/{DEFAULT_OUT.as_posix()}/")
    print(f"\nNext, call your kernel from {WRAPPER} and run `conformance run`.")
    print("If it has faults that must wait, `conformance accept` lists them as known. Then commit all these files.")
    return 0


def _keep_out_of_git(pattern: str) -> None:
    file = Path(".gitignore").resolve()
    lines = file.read_bytes().splitlines(keepends=True) if file.exists() else []
    if pattern.encode() not in map(bytes.strip, lines):
        gap = "\n" if lines and not lines[-1].endswith(b"\n") else ""
        write_atomically(file, b"".join(lines) + f"{gap}{pattern}\n".encode())
        print(f"Added {pattern} to .gitignore")
