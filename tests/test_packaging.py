import zipfile

from .support import ROOT


def test_the_wheel_runs_outside_the_checkout(project):
    built = project.run("--no-isolation", "--outdir", project.folder, ROOT, module="build")
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(project.folder.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == {"conformance"}
        wheel.extractall(project.folder / "site")
    project.env["PYTHONPATH"] = str(project.folder / "site")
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
        "--world-size=1",
    )
    assert done.returncode == 0, done.stderr
    assert len(project.results()["cells"]) == 3
    assert list((project.folder / "site/conformance/cases").glob("__pycache__/lstm.*"))
