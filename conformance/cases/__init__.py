"""The built-in ops. A wheel holds them in this folder; a checkout holds them in cases/ at its root."""

from pathlib import Path

_HERE = Path(__file__).parent
_IN_WHEEL = (_HERE / "matrix.yaml").exists()

FOLDER = _HERE if _IN_WHEEL else _HERE.parents[1] / "cases"
DEFAULT_MATRIX = (FOLDER if _IN_WHEEL else FOLDER.parent) / "matrix.yaml"
KNOWN_ISSUES = [*sorted(FOLDER.glob("known_issues*.yaml")), FOLDER / "kernels/known_issues.yaml"]
SWEEP_ISSUES = FOLDER / "sweep_issues.yaml"

DEFAULT_OP = "layer_norm"  # of `conformance init`

__path__ = [str(FOLDER)]


def op_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("[!_]*.py") if path.stem != "conftest")
