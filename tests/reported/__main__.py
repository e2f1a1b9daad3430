"""Scores the suite on the re-enacted reports, and notes each failing input: python -m tests.reported [BATCH]"""

import contextlib
import json
import sys

from conformance.running.launch import new_launcher

from ..support import Lab
from . import FOUND, Report, reports

with contextlib.closing(new_launcher()) as launcher:
    launcher.address()
    lab, paths, caught, accused, found = Lab(launcher), reports(*sys.argv[1:2]), 0, 0, {}
    for path in paths:
        bad, ok = map(Report(lab, path).judged, ("bad", "ok"))
        caught += (bad.status, ok.status) == ("fail", "pass")
        accused += ok.status == "fail"
        found |= {path.stem: bad.input} if bad.input else {}
        print(path.stem, "caught" if bad.status == "fail" else "MISSED", bad.why.partition("\n")[0], flush=True)
        if ok.status != "pass":
            print(f"  its fixed twin: {ok.status}", ok.why.partition("\n")[0])
FOUND.write_text(json.dumps(json.loads(FOUND.read_text()) | found, indent=0, sort_keys=True) + "\n")
print(f"Of {len(paths)} faults, {caught} were told from their fixed twins. Fixed twins accused: {accused}.")
