"""The faults from public reports that the suite tells from their fixed twins."""

import runpy

import pytest

from .reported import judge, reports
from .support import messages

# Each of these led to a profile or a check. `python -m tests.reported` runs the others too.
MENDED = ("flash_attention_443", "llama_cpp_17250", "pytorch_63806", "tensorflow_upstream_1008")


@pytest.mark.parametrize("path", [each for each in reports() if each.stem in MENDED], ids=lambda path: path.stem)
def test_a_reported_fault_fails_and_its_fix_passes(lab, path):
    runpy.run_path(str(path))["trigger"]()
    assert judge(lab, path, "bad").failing
    assert (fixed := judge(lab, path, "ok")).status == "pass", messages(fixed)
