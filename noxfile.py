"""The project's commands. Those that need no other torch share one environment, because torch takes gigabytes."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

import nox

ROOT = Path(__file__).parent
SHARED = ROOT / ".nox" / "shared"

REPORTS = ROOT / "reports"

# What the published table is made from: each run's packages, and its matrix in reports/matrices.
TORCH_2_9 = ["torch==2.9.1", "torchaudio==2.9.1"]
TORCH_2_14 = ["torch==2.14.1", "torchaudio==2.11.1"]
TORCH_2_16 = ["torch==2.16.0", "torchaudio==2.11.1"]
STACKS = {
    "torch-2.9.1": ("stock", TORCH_2_9),
    "torch-2.14.1": ("stock", TORCH_2_14),
    "torch-2.16.0": ("stock", TORCH_2_16),
    "xla": ("xla", [*TORCH_2_9, "torch_xla==2.9.0", "jax==0.7.1", "flax"]),  # GRU needs these under SPMD
    "returnn-2024": ("returnn", [*TORCH_2_14, "returnn==1.20240606.203725", "dm-tree", "h5py"]),
    "returnn": ("returnn", [*TORCH_2_14, "returnn", "dm-tree"]),
    "libraries": ("libraries", [*TORCH_2_14, "liger-kernel", "warprnnt_numba", "numba"]),
    "compile": ("compile", TORCH_2_14),
    "liger": ("liger", [*TORCH_2_16, "liger-kernel==0.8.7"]),
    "transformers": ("transformers", [*TORCH_2_16, "transformers==5.27.1"]),
    "fused": ("fused", TORCH_2_16),
    "narrow": ("narrow", [*TORCH_2_16, "torchao==0.18.0"]),
    "quantised": ("quantised", [*TORCH_2_16, "torchao==0.18.0", "bitsandbytes==0.51.0"]),
    "megatron": ("megatron", [*TORCH_2_14, "megatron-core==0.16.1"]),  # it needs torch.jit.script
}
NEWEST = "torch-2.16.0"
# The runs that are of no matrix, each with the stack that it uses.
OTHER_COMMANDS = {
    "bench": (NEWEST, ["bench", "--device", "cpu"]),
    "training": (NEWEST, ["train"]),
    **{f"sweep-{version}": (f"torch-{version}", ["sweep"]) for version in ("2.9.1", "2.14.1", "2.16.0")},
}
# Without these, torch_xla may look for a TPU on the network.
XLA_ON_THE_CPU = {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"}
# One thread each, and freed memory is kept, or the system would spend an eighth of the time handing it out again.
FOR_THE_TESTS = {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
PATIENT_RUN = ["run", "--timeout", "2400"]  # an XLA cell may take ten minutes, and longer on a slower processor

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


def stack(session: nox.Session, name: str, *more: str) -> str:
    """An interpreter with other packages. uv links each torch from one cache instead of copying it."""
    if not shutil.which("uv"):
        session.error("This session installs another torch with uv: pip install uv")
    folder = ROOT / ".nox" / "+".join([name, *more])
    interpreter, packages = str(folder / "bin" / "python"), [*STACKS[name][1], *more]
    session.run("uv", "venv", "--quiet", "--allow-existing", "--python", sys.executable, str(folder))
    session.run("uv", "pip", "install", "--quiet", "--python", interpreter, "--editable", ".", *packages)
    return interpreter


def matrix_of(name: str) -> str:
    return str(REPORTS / "matrices" / f"{STACKS[name][0]}.yaml")


def draw_table(session: nox.Session, interpreter: str) -> None:
    results = sorted(map(str, (REPORTS / "results").glob("*.json.gz")))
    session.run(interpreter, "-m", "conformance", "report", *results, "--out", str(REPORTS), silent=True)


@nox.session
def conformance(session: nox.Session) -> None:
    """Run the matrix. Arguments after -- go to `conformance run`."""
    session.run(python(session), "-m", "conformance", "run", *session.posargs)


@nox.session
def benchmark(session: nox.Session) -> None:
    """Judge and time the matrix. Arguments after -- go to `conformance bench`."""
    session.run(python(session), "-m", "conformance", "bench", *session.posargs)


@nox.session
def training(session: nox.Session) -> None:
    """Train two tiny models in each recipe. Arguments after -- go to `conformance train`."""
    session.run(python(session), "-m", "conformance", "train", *session.posargs)


@nox.session
def sweep(session: nox.Session) -> None:
    """Judge every operator of PyTorch. Arguments after -- go to `conformance sweep`."""
    session.run(python(session), "-m", "conformance", "sweep", *session.posargs)


@nox.session
def gate(session: nox.Session) -> None:
    """Compare two results files: nox -s gate -- BASE NEW"""
    session.run(python(session), "-m", "conformance", "gate", *session.posargs)


@nox.session
def report(session: nox.Session) -> None:
    """Draw the published table from reports/results, or pass the arguments after -- to `conformance report`."""
    if session.posargs:
        session.run(python(session), "-m", "conformance", "report", *session.posargs)
    else:
        draw_table(session, python(session))


@nox.session
def publish(session: nox.Session) -> None:
    """Regenerate reports/: every run on the CPU, or with `-- NAME [OPTIONS]` only that one, and then the table."""
    known = [*STACKS, *OTHER_COMMANDS]
    names, options = session.posargs[:1] or known, session.posargs[1:]
    if names[0] not in known:
        session.error(f"There is no run named {names[0]!r}. There are: {', '.join(known)}")
    for name in names:
        out, matrix = str(REPORTS / "latest" / name), matrix_of(name) if name in STACKS else str(ROOT / "matrix.yaml")
        packages, command = OTHER_COMMANDS.get(name, (name, [*PATIENT_RUN, "--matrix", matrix]))
        interpreter = stack(session, packages)
        run = ["-m", "conformance", *command, "--out", out, *options]
        session.run(interpreter, *run, env=XLA_ON_THE_CPU, success_codes=[0, 1])  # a new fault is published too
        session.run(interpreter, "scripts/pack_results.py", matrix, out, f"{REPORTS}/results/{name}.json.gz")
    draw_table(session, interpreter)


@nox.session
def xla(session: nox.Session) -> None:
    """Run the XLA tests, then every op on torch_xla's CPU runtime. Arguments after -- go to `conformance run`."""
    interpreter = stack(session, "xla")
    session.run(interpreter, "-m", "pytest", "-q", "tests/test_xla.py", env=XLA_ON_THE_CPU)
    run = ["-m", "conformance", *PATIENT_RUN, "--matrix", matrix_of("xla"), *session.posargs]
    session.run(interpreter, *run, env=XLA_ON_THE_CPU)


@nox.session
def returnn(session: nox.Session) -> None:
    """Show RETURNN's dtype error in its release of 2024-06-06, and that today's has none."""
    cell = ["--kernel=returnn", "--op=lstm", "--dtype=bf16+fp32", "--autocast=bf16", "--device=cpu", "--world-size=1"]
    for name in ("returnn-2024", "returnn"):
        interpreter = stack(session, name)
        session.run(interpreter, "-m", "pytest", "-q", "tests/test_returnn.py")
        session.run(interpreter, "-m", "conformance", "run", *cell, "--out", str(REPORTS / "latest" / f"{name}-lstm"))
    folders = [str(REPORTS / "latest" / f"{name}-lstm") for name in ("returnn-2024", "returnn")]
    session.run(interpreter, "-m", "conformance", "report", *folders, silent=True)
    session.run(interpreter, "-m", "conformance", "gate", *folders)


@nox.session
def libraries(session: nox.Session) -> None:
    """Run the tests that need other libraries, or that compile. Arguments after -- go to pytest."""
    files = ["tests/test_library_faults.py", "tests/test_library_liger.py", "tests/test_compile_faults.py"]
    files += ["tests/test_library_torchao.py", "tests/test_library_quantised.py", "tests/test_library_megatron.py"]
    interpreter = stack(session, "libraries", "returnn", "dm-tree", "torchao", "bitsandbytes", "megatron-core")
    session.run(interpreter, "-m", "pytest", "-q", "-rs", *files, *session.posargs, env={"CONFORMANCE_SLOW": "1"})


@nox.session
def tests(session: nox.Session) -> None:
    """Run the suite's own tests. Arguments after -- go to pytest."""
    # The tests start hundreds of interpreters, and where Python writes no bytecode each would compile the source again.
    session.run(python(session), "-m", "compileall", "-q", "conformance", "cases", "tests")
    on_each_core = ["-n", "auto", "--maxprocesses=4", "--dist=worksteal"]
    session.run(python(session), "-m", "pytest", *on_each_core, *session.posargs, env=FOR_THE_TESTS)


@nox.session
def score(session: nox.Session) -> None:
    """Print the catch rate and the false-alarm rate on the zoo."""
    session.run(python(session), "-m", "tests.score", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code, and mypy and import-linter on the source."""
    interpreter = python(session)
    session.run(interpreter, "-m", "ruff", "check")
    session.run(interpreter, "-m", "ruff", "format", "--check")
    session.run(interpreter, "-m", "mypy", "--strict")
    session.run(str(Path(interpreter).with_name("lint-imports")), "--no-cache")
