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
    assert set(own.checks) == {*checks.GENERAL, "inputs_untouched", "between_calls", "nan_and_inf"}


def test_a_fault_in_a_users_op_is_found_and_gets_a_repro(lab, project):
    faulty = project.write(
        "k.py", "import torch\ndef f(x, bias): return torch.nn.functional.gelu(x + bias, approximate='tanh')"
    )
    result = lab.cell(str(EXAMPLES / "bias_gelu.py"), f"{faulty}:f", out=project.folder)
    assert "forward" in failed_checks(result)
    done = project.script(result.repro)
    assert (done.returncode, done.stderr) == (1, "")


def test_the_example_in_the_docs_is_the_file():
    pages = {
        "reference/op-files.md": "bias_gelu.py",
        "gate-a-library.md": "matrix.yaml",
        "test-a-kernel.md": "swiglu.py",
    }
    for page, name in pages.items():
        assert (EXAMPLES / name).read_text() in (ROOT / "docs" / page).read_text()


@pytest.mark.parametrize(
    ("page", "test"), [("README.md", "test_cross_entropy"), ("docs/test-a-kernel.md", "test_rms_norm")]
)
def test_a_pages_first_assertion_fails_as_it_shows(page, test, monkeypatch):
    monkeypatch.setattr(pytest.Cache, "get", lambda cache, key, default: default)  # as on a first run
    text = (ROOT / page).read_text(encoding="utf-8")
    names = runpy.run_path(EXAMPLES / "kernels.py")
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names)
    torch.manual_seed(0)
    with pytest.raises(AssertionError) as raised:
        names[test]()
    printed = re.search(r"AssertionError: (.*?)```", text, re.DOTALL)[1].splitlines()
    told = [re.sub(r"[\d.,]", "", line).split() for line in (*str(raised.value).splitlines(), "...")]
    assert [line for line in printed if re.sub(r"[\d.,]", "", line).split() not in told] == []


@pytest.mark.quick
def test_the_generated_parts_of_the_docs_are_todays():
    """After a change, run `python scripts/reference.py`."""
    script = runpy.run_path(ROOT / "scripts/reference.py")
    pages = {each.name: each.read_text(encoding="utf-8") for each in script["PAGES"]}
    assert [name for name, text in pages.items() if script["rewritten"](text) != text] == []
    assert [name for name in checks.BUILT_IN if not re.search(rf"\| `{name}` \| \w", pages["checks.md"])] == []


@pytest.mark.quick
def test_every_link_in_the_docs_leads_somewhere():
    def leads_somewhere(page, link):
        file, _, anchor = link.partition("#")
        if not (target := page.parent / file if file else page).exists() or not anchor:
            return target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
        return anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]

    pages = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^\s)]+)", page.read_text("utf-8"))]
    in_code = (
        re.findall(r"docs/[\w/-]+\.md", path.read_text("utf-8")) for path in (ROOT / "conformance").rglob("*.py")
    )
    links += [(ROOT / "README.md", link) for found in in_code for link in found]
    assert [(page.name, link) for page, link in links if not leads_somewhere(page, link)] == []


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
