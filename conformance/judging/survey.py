"""The questions that planning asks of a process that has torch."""

import contextlib
import importlib.metadata
import importlib.util
import inspect
import platform
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from packaging.utils import canonicalize_name

from conformance import checks
from conformance.devices import device_named
from conformance.errors import UsageError
from conformance.judging.global_state import THREADS
from conformance.judging.loading import load_kernel, load_op
from conformance.judging.profiles import fit_profile
from conformance.matrix.cell import Kernel, OpSummary, Source
from conformance.matrix.schema import Supports
from conformance.oracle.problem import draw_operands, side
from conformance.results.model import Environment


def summarise_op(source: Source) -> OpSummary:
    op = load_op(source)
    try:
        operands = draw_operands(op, fit_profile(op, op.profiles[0], Supports())[0], seed=0)
    except Exception as error:
        raise UsageError(f"{source.place}: inputs() of {source.module} raised {error!r}") from None
    _require_signature(source, "reference", op.reference, ["p", "store"], list(operands))
    _require_signature(source, "call_function", op.call_function, ["kernel", "p"], list(operands))
    if taken := set(op.checks) & set(checks.BUILT_IN):
        raise UsageError(f"{source.place}: {source.module} names a check {taken.pop()!r}, as the suite does")
    return OpSummary(
        mixed=any(side(operand) == "B" for operand in operands.values()),
        has_stock=op.stock is not None,
        profiles=tuple(profile.name for profile in op.profiles),
        checks=tuple(checks.for_op(op)),
        sizes=tuple(op.sizes),
        options=tuple(op.options),
        bench_sizes=tuple(op.bench_sizes) or ("typical",),
    )


def _require_signature(
    source: Source, field: str, function: Callable[..., object] | None, leading: list[str], operands: list[str]
) -> None:
    try:
        if function is not None:
            inspect.signature(function).bind(*leading, **dict.fromkeys(operands))
    except TypeError as error:
        due = ", ".join([*leading, *operands])
        raise UsageError(f"{source.place}: {field} in {source.module} must take ({due}): {error}") from None


def missing_packages(kernels: Sequence[Kernel]) -> list[str | None]:
    missing = (next((p for p in kernel.requires if not (_importable(p) or _version(p))), None) for kernel in kernels)
    return [
        package and f"{package} is not installed" + (f"; install it with: {kernel.install}" if kernel.install else "")
        for kernel, package in zip(kernels, missing, strict=True)
    ]


def kernel_absence(kernel: Kernel, op: Source) -> str | None:
    """Why a built-in kernel does not load here. A user's broken target is a UsageError."""
    try:
        load_kernel(kernel.source, load_op(op))
    except UsageError as error:
        if not kernel.built_in:
            raise
        return str(error)
    return None


def survey_device(kind: str, world_sizes: Sequence[int]) -> tuple[dict[int, str | None], int | None]:
    """Why each world size cannot run, if it cannot, and how many processes the device has room for."""
    device = device_named(kind)
    absences = {size: device.absence(size) for size in world_sizes}
    return absences, None if all(absences.values()) else device.most_processes()


def describe_environment(packages: Sequence[str]) -> Environment:
    versions = {canonicalize_name(name): _version(name) for name in ("torchaudio", "torch_xla", *packages)}
    onednn = torch.backends.mkldnn.is_available()
    return Environment(
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.machine()}",
        packages={**{name: found for name, found in versions.items() if found}, "torch": str(torch.__version__)},
        cpu=_processor_name(),
        cpu_capability=torch.backends.cpu.get_cpu_capability(),
        native_fp16=onednn and torch.ops.mkldnn._is_mkldnn_fp16_supported(),
        native_bf16=onednn and torch.ops.mkldnn._is_mkldnn_bf16_supported(),
        gpu=_gpu_name(),
        tf32=torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32,
        threads=THREADS,
    )


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return None


def _importable(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def _gpu_name() -> str | None:
    with contextlib.suppress(RuntimeError, AssertionError):  # no driver, or a build without CUDA
        return torch.cuda.get_device_name()
    return None


def _processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()
