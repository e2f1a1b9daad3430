"""Where repro scripts lie in a run's folder."""

import hashlib
import re
import textwrap
from pathlib import Path

FOLDER = "repro"
SIGNATURE = "# Exits with 1 while the fault is there, and with 0 once it is fixed."
_LONGEST_NAME = 150


def heading(title: str, message: str) -> str:
    """Users' text starts on line 3, where Python no longer looks for an encoding."""
    texts = ("".join(each if each.isprintable() else " " for each in text) for text in (title, message))
    comments = (textwrap.fill(text, 118, initial_indent="# ", subsequent_indent="# ") for text in texts)
    return "\n".join([SIGNATURE, "#", *comments])


def repro_path(cell_id: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_+-]", "_", cell_id)[:_LONGEST_NAME]
    name = re.sub(r"^test", "of_test", name)  # or pytest would collect it
    if name != cell_id:
        name += f"-{hashlib.sha256(cell_id.encode()).hexdigest()[:8]}"
    return f"{FOLDER}/{name}.py"


def remove_old_repros(out: Path, keep: set[str]) -> None:
    """Only those that the suite wrote."""
    for path in (out / FOLDER).glob("*.py"):
        if f"{FOLDER}/{path.name}" not in keep and path.read_bytes().startswith(SIGNATURE.encode()):
            path.unlink()
            path.with_suffix(".pt").unlink(missing_ok=True)
