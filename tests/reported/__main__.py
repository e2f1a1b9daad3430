"""Scores the suite on the re-enacted reports: python -m tests.reported [BATCH]"""

import contextlib
import sys

from conformance.running.launch import new_launcher

from ..support import Lab
from . import judge, reports

with contextlib.closing(new_launcher()) as launcher:
    launcher.address()
    lab, paths, caught, accused = Lab(launcher), reports(*sys.argv[1:2]), 0, 0
    for path in paths:
        (bad, why), (ok, why_not) = (judge(lab, path, kernel) for kernel in ("bad", "ok"))
        caught += (bad, ok) == ("fail", "pass")
        accused += ok == "fail"
        print(path.stem, "caught" if bad == "fail" else f"MISSED ({bad})", why.partition("\n")[0], flush=True)
        if ok != "pass":
            print(f"  its fixed twin: {ok}", why_not.partition("\n")[0])
print(f"Of {len(paths)} faults, {caught} were told from their fixed twins. Fixed twins accused: {accused}.")
