"""Scores the suite on the re-enacted reports: python -m tests.reported [BATCH]"""

import contextlib
import sys

from conformance.running.launch import new_launcher

from ..support import Lab, messages
from . import judge, reports

with contextlib.closing(new_launcher()) as launcher:
    launcher.address()
    lab, paths, caught, accused = Lab(launcher), reports(*sys.argv[1:2]), 0, 0
    for path in paths:
        bad, ok = (judge(lab, path, kernel) for kernel in ("bad", "ok"))
        caught += bad.failing and ok.status == "pass"
        accused += ok.failing
        print(path.stem, "caught" if bad.failing else f"MISSED ({bad.status})", messages(bad).partition("\n")[0])
        if ok.status != "pass":
            print(f"  its fixed twin: {ok.status}", ok.reason or messages(ok).partition("\n")[0], flush=True)
print(f"Of {len(paths)} faults, {caught} were told from their fixed twins. Fixed twins accused: {accused}.")
