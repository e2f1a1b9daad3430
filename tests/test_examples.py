"""The examples in the docs."""

import re
import runpy

import pytest
import torch

from conformance import cases
from conformance.checking import checks
from conformance.matrix.load import load_matrix

from .support import ROOT, failed_checks

EXAMPLES = ROOT / "docs/examples"


def test_a_users_op_gets_every_general_check_and_a_wrapped_kernel_passes_in_part(lab):
    wrapped, own = lab.run(load_matrix(EXAMPLES / "matrix.yaml"), dtype="fp16+fp32", autocast="fp16", world_size=2)
    assert (wrapped.status, own.status) == ("pass", "pass")
    assert "profile many_rows" in [each.message for each in wrapped.skips]
    assert set(own.checks) == {*checks.GENERAL, *checks.OF_ALL_RUNS, "between_calls", "nan_and_inf"}


def test_a_fault_in_a_users_op_is_found_and_gets_a_repro(lab, project):
    faulty = project.write(
        "k.py", "import torch\ndef f(x, bias): return torch.nn.functional.gelu(x + bias, approximate='tanh')"
    )
    result = lab.cell(str(EXAMPLES / "bias_gelu.py"), f"{faulty}:f", out=project.folder)
    assert "forward" in failed_checks(result)
    done = project.script(result.repro)
    assert (done.returncode, done.stderr) == (1, "")


def test_the_example_in_the_docs_is_the_file():
    for page, name in (("own-op.md", "bias_gelu.py"), ("kernels.md", "matrix.yaml"), ("kernels.md", "swiglu.py")):
        assert (EXAMPLES / name).read_text() in (ROOT / "docs" / page).read_text()


def test_the_readmes_assertion_fails_as_it_shows():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    names = {"torch": torch, "F": torch.nn.functional, **runpy.run_path(EXAMPLES / "kernels.py")}
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], names)
    torch.manual_seed(0)
    with pytest.raises(AssertionError) as raised:
        names["test_rms_norm"]()
    shown = re.search(r"AssertionError: (.*?)```", readme, re.DOTALL)[1].splitlines()
    told = [re.sub(r"[\d.,]", "", line).split() for line in (*str(raised.value).splitlines(), "...")]
    assert [line for line in shown if re.sub(r"[\d.,]", "", line).split() not in told] == []


@pytest.mark.quick
def test_the_docs_have_todays_ops_and_checks():
    """After a change, run `python scripts/op_tables.py`."""
    page = (ROOT / "docs/ops.md").read_text(encoding="utf-8")
    assert runpy.run_path(ROOT / "scripts/op_tables.py")["rewritten"](page) == page
    assert [name for name in checks.BUILT_IN if f"`{name}`" not in (ROOT / "docs/checks.md").read_text()] == []


@pytest.mark.quick
def test_the_docs_have_todays_policy():
    """After a change, run `python scripts/policy_table.py`."""
    script = runpy.run_path(ROOT / "scripts/policy_table.py")
    pages = {each.name: each.read_text(encoding="utf-8") for each in script["PAGES"]}
    assert [name for name, text in pages.items() if script["rewritten"](text) != text] == []


@pytest.mark.quick
def test_nothing_asks_where_an_op_came_from():
    library = (path for path in (ROOT / "conformance").rglob("*.py") if "DerivedOp" in path.read_text())
    assert {path.parent.name for path in library} == {"deriving", "sweeping"}  # which make such ops


@pytest.mark.quick
def test_the_library_names_no_op():
    named = re.compile(rf"""["']({"|".join(cases.op_names())})["']""")
    library = [path for path in (ROOT / "conformance").rglob("*.*") if path.suffix in (".py", ".jinja", ".yaml")]
    found = {path.relative_to(ROOT / "conformance").as_posix() for path in library if named.search(path.read_text())}
    # The default of `init`, and the names of torch's own functions.
    assert found == {
        "cases/__init__.py",
        "auditing/seeding.py",
        "auditing/sites.py",
        "oracle/operators.py",
        "oracle/reference.py",
    }
