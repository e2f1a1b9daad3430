"""The machine and the packages that a result was made with."""

import contextlib
import importlib.metadata
import platform
from collections.abc import Sequence
from pathlib import Path

import torch
from packaging.utils import canonicalize_name

from conformance.results.model import Environment
from conformance.torch_compat import onednn_has
from conformance.torch_state import TF32


def describe_environment(packages: Sequence[str]) -> Environment:
    versions = {canonicalize_name(name): installed_version(name) for name in ("torchaudio", "torch_xla", *packages)}
    return Environment(
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.machine()}",
        packages={**{name: found for name, found in versions.items() if found}, "torch": str(torch.__version__)},
        cpu=_processor_name(),
        cpu_capability=torch.backends.cpu.get_cpu_capability(),
        native_fp16=onednn_has("fp16"),
        native_bf16=onednn_has("bf16"),
        gpu=_gpu_name(),
        tf32=not {"tf32", "default"}.isdisjoint(TF32.read().switches.values()),
        threads=torch.get_num_threads(),
    )


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return None


def _gpu_name() -> str | None:
    with contextlib.suppress(RuntimeError, AssertionError):  # no driver, or a build without CUDA
        return torch.cuda.get_device_name()
    return None


def _processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()
