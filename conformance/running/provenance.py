"""What every verdict of a run rests on, so that a resumed run can tell whether they still stand."""

import hashlib
import importlib.metadata
import os
import sys
from pathlib import Path

from conformance.running.watcher import libraries, stamp

_STEERING_VARIABLES = (
    *("ATEN_", "CUBLAS_", "CUDA_", "CUDNN_", "DNNL_", "LD_", "MKL_", "NCCL_", "NUMBA_", "NVIDIA_", "ONEDNN_"),
    *("PJRT_", "PYTHONPATH", "PYTORCH_", "TORCH", "TRITON_", "XLA_"),
)
# Where a cache lies changes no result, and torch sets one of these itself, from TMPDIR.
_CACHE_VARIABLES = ("_CACHE_DIR", "_CACHE_PATH")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:16]


def installation() -> dict[str, str]:
    """All that a worker starts with: its settings, the packages, and the files of the suite and of torch."""
    found = {
        f"the variable {name}": digest(value)
        for name, value in os.environ.items()
        if name.startswith(_STEERING_VARIABLES) and not name.endswith(_CACHE_VARIABLES)
    }
    for package in importlib.metadata.distributions():
        folder = Path(str(getattr(package, "_path", "")))  # its name holds the version
        found.setdefault(f"the package {folder.stem.partition('-')[0]}", str(folder))
    files = {vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")}
    files |= {str(path) for path in Path(__file__).parents[1].rglob("*.py")} | libraries()
    return found | {f"the file {name}": stamp(name) for name in sorted(each for each in files if isinstance(each, str))}
