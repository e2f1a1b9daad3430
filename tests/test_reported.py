"""Every re-enacted report, at the least effort that shows it. `python -m tests.reported` scores them at the default."""

import runpy

import pytest

from .reported import judge, reports
from .support import ROOT

SCORES = (ROOT / "docs/scores.md").read_text()
MISSED, ACCUSED = (
    SCORES.partition(heading)[2].partition("\n#")[0] for heading in ("### Missed", "### Twins that fail")
)
EFFORTS = (0.05, 1, 4)  # on another processor, the search may need a few more inputs
# The search takes about as long for these as for all the others.
DEAR = ("fla_104", "fla_1142", "fla_1143", "flashinfer_4311", "llamacpp_15625", "vllm_936", "vllm_23279", "vllm_30887")


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.stem, marks=[pytest.mark.thorough] if path.stem in DEAR else [])
        for path in reports()
        if f"`{path.stem}`" not in MISSED
    ],
)
def test_a_reported_fault_fails(lab, path):
    assert any(judge(lab, path, "bad", effort, first=True)[0] == "fail" for effort in EFFORTS)


@pytest.mark.parametrize("path", reports(), ids=lambda path: path.stem)
def test_a_fault_is_real_and_its_fix_passes(lab, path):
    """Unless the docs say that it does not."""
    runpy.run_path(str(path))["trigger"]()
    if f"`{path.stem}`" not in ACCUSED:
        status, why = judge(lab, path, "ok", EFFORTS[0])
        assert status == "pass", why
