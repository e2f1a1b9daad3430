"""The examples in the docs."""

import importlib
import re

import pytest

from conformance import cases, checks
from conformance.matrix.load import load_matrix

from .support import ROOT, failed_checks

EXAMPLES = ROOT / "docs/examples"


def test_a_users_op_gets_every_general_check_and_a_wrapped_kernel_passes_in_part(lab):
    wrapped, own = lab.run(load_matrix(EXAMPLES / "matrix.yaml"), dtype="fp16+fp32", autocast="fp16", world_size=2)
    assert (wrapped.status, own.status) == ("pass", "pass")
    assert "profile many_rows" in wrapped.skipped
    assert set(own.checks) == set(checks.GENERAL)


def test_a_fault_in_a_users_op_is_found_and_gets_a_repro(lab, project):
    faulty = project.write(
        "k.py", "import torch\ndef f(x, bias): return torch.nn.functional.gelu(x + bias, approximate='tanh')"
    )
    result = lab.cell(str(EXAMPLES / "bias_gelu.py"), f"{faulty}:f", out=project.folder)
    assert "forward" in failed_checks(result)
    done = project.script(result.repro)
    assert (done.returncode, done.stderr) == (1, "")


def test_the_example_in_the_docs_is_the_file():
    for page, name in (("own-op.md", "bias_gelu.py"), ("kernels.md", "matrix.yaml")):
        assert (EXAMPLES / name).read_text() in (ROOT / "docs" / page).read_text()


@pytest.mark.parametrize("name", cases.op_names())
def test_the_docs_name_every_profile_setting_and_check(name):
    op = importlib.import_module(f"conformance.cases.{name}").OP
    rows = [line for line in (ROOT / "docs/ops.md").read_text().splitlines() if line.startswith(f"| `{name}` |")]
    assert re.findall(r"\w+", rows[-1]) == [name, *op.sizes, *op.options, *(profile.name for profile in op.profiles)]
    timed = next(line for line in (ROOT / "docs/bench.md").read_text().splitlines() if line.startswith(f"| `{name}` |"))
    sizes = [value for size in op.bench_sizes.values() for key, value in size.items() if key in op.sizes]
    assert list(map(int, re.findall(r"\d+", timed))) == sizes
    assert all(f"`{check}`" in (ROOT / "docs/checks.md").read_text() for check in checks.for_op(op))
