"""The questions that planning asks of a process that has torch."""

import importlib.metadata
import importlib.util
import inspect
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from conformance.checking import checks
from conformance.devices import device_named
from conformance.devices.environment import describe_environment as describe_environment
from conformance.devices.environment import installed_version
from conformance.errors import UsageError, suggestion
from conformance.loading import import_source, load_kernel, load_op
from conformance.matrix.kernel import Kernel, OpSummary
from conformance.oracle.marks import Exact
from conformance.oracle.problem import draw_operands, has_b_operand, side
from conformance.oracle.reference import call_reference, takes_store
from conformance.results.model import OpNotes, ProfileNotes
from conformance.running.availability import DeviceSummary
from conformance.running.provenance import installation as installation
from conformance.spec.cell import Source
from conformance.spec.op import Op, Operand, Profile
from conformance.spec.profiles import Limits


def summarise_op(source: Source) -> OpSummary:
    op = load_op(source)
    try:
        operands = draw_operands(op, Limits().fit(op, op.profiles[0]), seed=0)
    except Exception as error:
        raise UsageError(f"{source.place}: inputs() of {source.module} raised {error!r}") from None
    _require_signature(source, "reference", op.reference, ["p", *["store"] * takes_store(op, operands)], list(operands))
    _require_signature(source, "call_function", op.call_function, ["kernel", "p"], list(operands))
    if op.shards:
        _require_shardable(source, op, {name: each.value for name, each in operands.items()})
    if taken := set(op.checks) & set(checks.RESERVED):
        raise UsageError(f"{source.place}: {source.module} names a check {taken.pop()!r}, as the suite does")
    return OpSummary(
        mixed=has_b_operand(op),
        has_stock=op.stock is not None,
        profiles=tuple(profile.name for profile in op.profiles),
        checks=tuple(checks.for_op(op)),
        sizes=tuple(op.sizes),
        options=tuple(op.options),
        bench_sizes=() if op.shards or op.is_optimizer else tuple(op.bench_sizes) or ("typical",),
        notes=_notes(source, op, operands),
        sharded=bool(op.shards),
        dropped=tuple(op.dropped),
    )


def _notes(source: Source, op: Op, operands: Mapping[str, Operand]) -> OpNotes:
    def options(profile: Profile) -> dict[str, str]:
        return {name: str(value) for name, value in profile.settings.items() if op.options.get(name, value) != value}

    sides = [side(each) for each in operands.values() if each.role == "parameter" or op.is_optimizer]
    return OpNotes(
        about=" ".join((inspect.getdoc(import_source(source)) or "").partition("\n\n")[0].split()),
        weights=None if not sides else "A" if sides[0] == "A" else "B",
        profiles={
            each.name: ProfileNotes(severity=op.severity_of(each), finds=each.finds, options=options(each))
            for each in op.profiles
        },
    )


def _require_signature(
    source: Source, field: str, function: Callable[..., object] | None, leading: list[str], operands: list[str]
) -> None:
    try:
        if function is not None:
            inspect.signature(function).bind(*leading, **dict.fromkeys(operands))
    except TypeError as error:
        expected = ", ".join([*leading, *operands])
        raise UsageError(f"{source.place}: {field} in {source.module} must take ({expected}): {error}") from None


def _require_shardable(source: Source, op: Op, operands: Mapping[str, Tensor]) -> None:
    tensors = dict(operands)
    try:
        tensors |= call_reference(op, Limits().fit(op, op.profiles[0]), Exact(), operands)
    except Exception as error:
        raise UsageError(f"{source.place}: reference() of {source.module} raised {error!r}") from None
    for name, dim in op.shards.items():
        if name not in {*tensors, *inspect.signature(op.reference).parameters}:
            raise UsageError(f"{source.place}: shards: {name!r} is no operand or result{suggestion(name, tensors)}")
        if name in tensors and dim not in range(-tensors[name].dim(), tensors[name].dim()):
            raise UsageError(f"{source.place}: shards: {name} has no dimension {dim!r}")


def missing_packages(kernels: Sequence[Kernel]) -> list[str | None]:
    """For each kernel, what it requires and this machine lacks."""

    def absence(kernel: Kernel) -> str | None:
        missing = [name for name in kernel.requires if not (_importable(name) or installed_version(name))]
        hint = f"; install it with: {kernel.install}" if kernel.install else ""
        return f"{missing[0]} is not installed{hint}" if missing else None

    return [absence(kernel) for kernel in kernels]


def kernel_absence(kernel: Kernel, op: Source) -> str | None:
    """Why a built-in kernel does not load here. A user's broken target is a UsageError."""
    try:
        load_kernel(kernel.source, load_op(op))
    except UsageError as error:
        if not kernel.built_in:
            raise
        return str(error)
    return None


def survey_device(kind: str, world_sizes: Sequence[int]) -> DeviceSummary:
    device = device_named(kind)
    absences = {size: device.absence(size) for size in world_sizes}
    capabilities = {size: device.compute_capability(size) for size in world_sizes if not absences[size]}
    return DeviceSummary(absences, capabilities, device.most_processes() if capabilities else None)


def _importable(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False
