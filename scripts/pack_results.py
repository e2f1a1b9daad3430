"""Pack a run, with its repro scripts, into one compressed file: pack_results.py MATRIX FOLDER FILE.json.gz"""

import sys
from pathlib import Path

from conformance.matrix.known_issues import mark_known
from conformance.matrix.load import load_matrix
from conformance.results.files import gather_scripts, read_results, write_results
from conformance.sweeping import sweep

matrix, folder, packed = map(Path, sys.argv[1:])
results = gather_scripts(read_results(folder), folder)
if not results.complete:
    sys.exit(f"{folder}: the run is incomplete")
# So that listing a fault that the run found does not take another run.
listed = [*load_matrix(matrix).known_issues, *sweep.known_issues()]
issues = [issue for issue in listed if issue.holds_in(results.environment)]
for cell in results.cells:
    mark_known(cell, issues)
write_results(results, packed)
