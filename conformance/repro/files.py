"""Where repro scripts lie in a run's folder."""

import hashlib
import re
from pathlib import Path

FOLDER = "repro"
SIGNATURE = "# Exits with 1 while the fault is there, and with 0 once it is fixed."
_LONGEST_NAME = 150


def repro_path(cell_id: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_+-]", "_", cell_id)[:_LONGEST_NAME]
    if name != cell_id:
        name += f"-{hashlib.sha256(cell_id.encode()).hexdigest()[:8]}"
    return f"{FOLDER}/{name}.py"


def remove_old_repros(out: Path, keep: set[str]) -> None:
    """Only those that the suite wrote."""
    for path in (out / FOLDER).glob("*.py"):
        if f"{FOLDER}/{path.name}" not in keep and path.read_bytes().startswith(SIGNATURE.encode()):
            path.unlink()
