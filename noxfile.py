"""The project's commands. All sessions share one environment, because torch takes gigabytes."""

import hashlib
import os
import sys
from pathlib import Path

import nox

ROOT = Path(__file__).parent
SHARED = ROOT / ".nox" / "shared"

nox.options.sessions = ["lint", "tests", "conformance"]
nox.options.default_venv_backend = "none"


def python(session: nox.Session) -> str:
    """The interpreter to run in, with the project installed once for each version of pyproject.toml."""
    if own := os.environ.get("CONFORMANCE_PYTHON"):
        return own
    interpreter, stamp = SHARED / "bin" / "python", SHARED / "installed"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    if not (interpreter.exists() and stamp.exists() and stamp.read_text() == wanted):
        session.log("Installing into %s. The first time, torch takes a few minutes.", SHARED)
        session.run(sys.executable, "-m", "venv", str(SHARED))
        session.run(str(interpreter), "-m", "pip", "install", "--quiet", "--editable", ".[dev]")
        stamp.write_text(wanted)
    return str(interpreter)


@nox.session
def conformance(session: nox.Session) -> None:
    """Run the matrix. Arguments after -- go to `conformance run`."""
    session.run(python(session), "-m", "conformance", "run", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the suite's own tests. Arguments after -- go to pytest."""
    session.run(python(session), "-m", "pytest", "-n", "auto", "--maxprocesses=4", "--dist=worksteal", *session.posargs)


@nox.session
def score(session: nox.Session) -> None:
    """Print the catch rate and the false-alarm rate on the zoo."""
    session.run(python(session), "-m", "tests.score", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code, and mypy on the source."""
    interpreter = python(session)
    session.run(interpreter, "-m", "ruff", "check")
    session.run(interpreter, "-m", "ruff", "format", "--check")
    session.run(interpreter, "-m", "mypy", "--strict")
