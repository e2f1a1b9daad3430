import io
import zipfile

import pytest

from conformance.starter.requirement import own_wheel

from .support import ROOT, Project


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The wheel, unpacked. On PYTHONPATH, its metadata hides that of the installed copy."""
    folder = tmp_path_factory.mktemp("wheel")
    built = Project(folder).run("--no-isolation", "--outdir", folder, ROOT, module="build")
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_and_inits_copy_of_it_hold_the_package_and_the_plugin(site):
    copied = zipfile.ZipFile(io.BytesIO(own_wheel()[1])).namelist()
    for names in ([path.name for path in site.iterdir()], copied):
        tops = {name.split("/")[0] for name in names if ".dist-info" not in name} - {"__pycache__"}
        assert tops == {"conformance", "amp_conformance_plugin.py"}


@pytest.mark.parametrize(
    ("package", "flags", "status", "said"),
    [
        ("tests/conformance", [], 0, "1 passed"),
        ("conformance", ["--conformance-seed=1"], 0, "1 passed"),
        ("conformance", ["-p", "conformance.plugin"], 0, "1 passed"),
        ("conformance", ["-p", "no:conformance.plugin", "--conformance-seed=1"], 4, "unrecognized arguments"),
        ("conformance", ["--conformance-matrix=matrix.yaml"], 4, "own package `conformance` hides"),
    ],
)
def test_a_project_keeps_its_own_package_named_conformance(project, site, package, flags, status, said):
    project.env["PYTHONPATH"] = str(site)
    project.write(f"{package}/__init__.py", "OWN = True")
    project.write(f"{package}/test_own.py", "from conformance import OWN\ndef test_own(): assert OWN")
    done = project.run(*flags, module="pytest")
    assert (done.returncode, said in done.stdout + done.stderr) == (status, True), done


def test_the_wheel_runs_outside_the_checkout(project, site):
    project.env["PYTHONPATH"] = str(site)
    for name in ("PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX"):  # its byte code shows which copy ran
        project.env.pop(name, None)
    project.write("cases/layer_norm.py", "raise SystemExit('the user has a cases folder too')")

    done = project.run(
        "run",
        "--kernel=torch,sdpa_math",
        "--op=attention,lstm",
        "--dtype=bf16",
        "--autocast=off",
        "--device=cpu",
        "--quick",
    )
    assert done.returncode == 0, done.stderr
    assert len(project.results()["cells"]) == 3
    assert list((site / "conformance/cases").glob("__pycache__/lstm.*"))
