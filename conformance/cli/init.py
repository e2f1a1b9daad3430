"""`conformance init`."""

import os
from argparse import Namespace
from pathlib import Path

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
    print(f"\nNext, call your kernel from {WRAPPER} and run `conformance run`.")
    print("If it has faults that must wait, `conformance accept` lists them as known. Then commit all these files.")
    return 0
