"""Running a kernel once, and writing down all that it did."""

import contextlib
import functools
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy
import torch
from torch import Tensor

from conformance.checking.link import Link
from conformance.checking.margins import Margins
from conformance.checking.raised import Breakdown
from conformance.checking.sharding import Sharding
from conformance.checking.subject import NotADropInError, Subject
from conformance.checking.triton_kernels import Launches, TooManyProgramsError
from conformance.checking.variant import Tensors, Variant
from conformance.devices.base import Device
from conformance.oracle.place import HOST
from conformance.oracle.problem import Problem
from conformance.oracle.reference import Key, Outline
from conformance.results.failure import Failure
from conformance.spec.op import Op
from conformance.torch_state import pin

Outlines = Mapping[str, Outline]
_FEW = 4096  # elements


class DeviceLostError(Exception):
    """The kernel has left its device unusable to this process."""

    def __init__(self, lasting: str, cause: Failure, tensors: Tensors) -> None:
        super().__init__(lasting)
        shapes = ", ".join(f"{name} of shape {list(each.shape)}" for name, each in tensors.items())
        remark, self._activity = f"left its device unusable ({lasting})", f"{cause.phase} {cause.how}".strip()
        place = cause.model_dump(include={"profile", "rank", "variant"})
        self.failure = Failure(kind="crash", remark=remark, detail=f"given {shapes}\n{cause.detail}", **place)

    def in_this_process(self) -> Failure:
        """Where no supervisor adds what the kernel was doing."""
        return Failure(
            **self.failure.model_dump(exclude={"message", "remark"}), remark=f"{self._activity} {self.failure.remark}"
        )


@dataclass
class Observation:
    inputs: Tensors
    outputs: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    misshapen: list[Failure] = field(default_factory=list)
    overwritten: dict[str, str] = field(default_factory=dict)  # what the kernel wrote to, and in which phase
    overruns: dict[str, str] = field(default_factory=dict)  # by phase, a tensor of its own that it wrote past
    detached: list[str] = field(default_factory=list)  # the outputs that have a gradient only in the reference
    stopped: Breakdown | None = None
    launches: Launches = field(default_factory=Launches)
    complete: bool = False  # every rank got through forward and backward

    def differences(self, other: "Observation") -> dict[Key, int]:
        """How many elements of each tensor are not the same in the two."""
        found = {}
        for kind, ones, others in (
            ("output", self.outputs, other.outputs),
            ("gradient", self.gradients, other.gradients),
        ):
            for name, one in ones.items():
                if name in others and not equal(one, others[name]):
                    found[kind, name] = int(((one != others[name]) & ~(one.isnan() & others[name].isnan())).sum())
        return {key: count for key, count in found.items() if count}

    def repeats(self, other: "Observation") -> bool:
        """Whether the two have the same tensors, in the same dtypes and with the same values."""
        ones, others = (
            [{n: t.dtype for n, t in part.items()} for part in (s.outputs, s.gradients)] for s in (self, other)
        )
        return ones == others and not self.differences(other)

    @property
    def breakdowns(self) -> list[Failure]:
        """Why it stopped early on this rank."""
        return [self.stopped.failure] if self.stopped else list(self.misshapen)


class Stage:
    """The kernel and its tensors on the device. A second call finds the same ones, updated in place."""

    def __init__(self) -> None:
        self.subject: Subject | None = None
        self.fed: dict[str, Tensor] = {}
        self.inputs: dict[str, Tensor] = {}  # copies of those, which the kernel gets
        self._histories: dict[str, object] = {}

    def set(self, caller: "Caller", problem: Problem, variant: Variant) -> tuple[Subject, Tensors]:
        """With the tensors that have gradients."""
        where = caller.device.activate()
        if self.subject is None:
            self.subject = Subject(caller.kernel, problem, where, caller.remedy)
        else:
            self.subject.update(problem)
            # One that the kernel has worked on in place belongs to the first call's graph.
            self.inputs = {name: each for name, each in self.inputs.items() if each.grad_fn is self._histories[name]}
            with torch.no_grad():
                for name, tensor in [*self.fed.items(), *self.inputs.items()]:
                    tensor.copy_(problem.tensors[name]).grad = None
        fresh = [name for name in problem.named("input", "constant") if name not in self.fed]
        self.fed = {
            name: problem.tensors[name].to(where, copy=True) if name in fresh else self.fed[name]
            for name in problem.named("input", "constant")
        }
        for name in (name for name in problem.named("input") if name in fresh):
            caller.device.distribute(self.fed[name])
        every = self.fed | self.subject.state
        leaves = {name: every[name].requires_grad_(variant.requires_grad(name)) for name in problem.differentiable}
        self.inputs = {n: self.inputs[n] if n in self.inputs else variant.lay_out(n, t) for n, t in self.fed.items()}
        self._histories = {name: each.grad_fn for name, each in self.inputs.items()}
        return self.subject, leaves

    def keeping(self, names: Collection[str] = ()) -> "Stage":
        """The next call gets new tensors for the other inputs."""
        self.fed, self.inputs = ({n: t for n, t in each.items() if n in names} for each in (self.fed, self.inputs))
        return self


@dataclass(frozen=True)
class Caller:
    """Calls one kernel, on one rank's device."""

    kernel: Any
    device: Device
    link: Link
    remedy: str | None = None  # the code of a workaround to call it through
    surround: Callable[[], None] = lambda: None  # sets what the kernel is to run under
    most_programs: float = float("inf")  # in one launch under Triton's interpreter
    watched: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext  # around each pass
    margins: Callable[[], Margins] | None = None  # only for a kernel that stores through pointers

    def observe(
        self,
        problem: Problem,
        outlines: Outlines,
        variant: Variant,
        stage: Stage | None = None,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> Observation:
        """`meanwhile` makes the other call of a variant that interrupts this one."""
        seen, where, stage = Observation(problem.tensors), self.device.activate(), stage or Stage()
        seen.launches = Launches(getattr(variant, "configuration", 0), self.most_programs, hasattr(variant, "tunes"))
        sharding, whole, expected_shapes = (
            self.sharding(problem),
            problem,
            {n: each.shape for n, each in outlines.items()},
        )
        problem, outlines = sharding.problem(whole), sharding.outlines(outlines)
        home = problem.place.device
        place = {"profile": problem.profile.name, "rank": self.device.rank, "variant": variant.code}
        charged = functools.partial(self._charged, seen, problem, place, variant.describe())
        margins = self.margins and self.margins()
        guarded = margins or contextlib.nullcontext()
        with charged("forward"):
            subject, leaves = stage.set(self, problem, variant)
            inputs = stage.inputs
            forward = variant.prepare(subject, inputs, leaves)
            if not problem.op.recover:  # it is to draw what the reference drew
                self.device.seed(problem.seed + problem.seed_offset)
            with problem.allowance.precision.autocasting(self.device.kind), self.watched(), guarded:
                outputs = forward(inputs)
            self.device.synchronize()
            _note_overrun(seen, "forward", margins)
            seen.outputs = _copy_outputs(outputs, outlines, home)
            seen.misshapen = list(_misshapen(outputs, outlines, where, place))
            to_be_kept = (name for name in problem.operands if name not in problem.writable and name not in outlines)
            handed = {name: (subject.state | inputs)[name] for name in to_be_kept}
            _note_overwritten(seen, "forward", handed, problem.tensors)
        if not self._all_ranks_go_on(seen):
            return replace(seen, outputs={}) if sharding.dims else seen
        if variant.interrupts("forward"):
            meanwhile()
            subject.resume(inputs)
            seen.outputs = _copy_outputs(outputs, outlines, home)
        seen.outputs = sharding.joined(seen.outputs)
        roots = {
            name: outputs[name]
            for name, expected in outlines.items()
            if expected.has_gradient and outputs[name].requires_grad
        }
        seen.detached = [name for name, expected in outlines.items() if expected.has_gradient and name not in roots]
        roots.pop(problem.profile.settings.get("unused_output", ""), None)
        expected = {
            f"{name}.grad": sharding.shard(name, whole.upstream(name, expected_shapes[name])).to(root.dtype)
            for name, root in roots.items()
        }
        upstream = {name: gradient.to(where, copy=True) for name, gradient in expected.items()}
        with charged("backward"):
            if roots:
                with self.watched(), guarded:
                    variant.backward(list(roots.values()), list(upstream.values()), leaves)
            self.device.synchronize()
            _note_overrun(seen, "backward", margins)
            seen.gradients = gradients_of(leaves, home)
            upstream = {name: each for name, each in upstream.items() if name not in problem.writable}
            _note_overwritten(seen, "backward", handed | upstream, problem.tensors | expected)
        seen.complete = self._all_ranks_go_on(seen)
        if seen.complete and variant.interrupts("backward"):
            meanwhile()
            seen.gradients = gradients_of(leaves, home)
        if seen.complete:
            seen.gradients = sharding.joined(seen.gradients, whole.tensors)
        return seen

    def sharding(self, problem: Problem) -> Sharding:
        return Sharding(problem.op.shards, self.device.rank, self.link)

    @contextlib.contextmanager
    def _charged(
        self, seen: Observation, problem: Problem, place: Mapping[str, Any], how: str, phase: str
    ) -> Iterator[None]:
        """Whatever happens inside is the kernel's doing: an exception, a crash or a hang."""
        self.link.enter(f"{phase} {how}".strip(), **place)
        try:
            self.surround()
            with seen.launches.watched(), warnings.catch_warnings():
                if problem.profile.is_derived or place["variant"]:  # the user never made this call
                    warnings.simplefilter("ignore")
                yield
        except NotADropInError as error:
            seen.stopped = Breakdown(Failure(kind="not_a_drop_in", remark=str(error), **place))
        except Exception as error:
            # The oracle may have taken the room that the kernel lacks.
            is_crowded = isinstance(error, torch.OutOfMemoryError) and not problem.place.is_host
            if is_crowded or isinstance(error, TooManyProgramsError) or _is_the_ops_own_typo(error, problem.op):
                pin()
                raise
            seen.stopped = Breakdown.of(error, phase=phase, how=how, **place)
            if lasting := self.device.lasting_error():
                raise DeviceLostError(lasting, seen.stopped.failure, problem.tensors) from None
        pin()
        self.link.enter(None, profile=place["profile"])

    def _all_ranks_go_on(self, seen: Observation) -> bool:
        """Ranks stop together, or the rest would wait in a collective for ever."""
        breakdown = next(iter(seen.breakdowns), None)
        return all(self.link.gather(breakdown is None, breakdown))


def snapshot(tensor: Tensor, home: torch.device = HOST) -> Tensor:
    tensor = tensor.detach()
    if tensor.is_sparse and tensor.is_floating_point():  # its repeated entries are not to be summed in half precision
        tensor = tensor.to(home).double().to_dense().to(tensor.dtype)
    return tensor.to_dense().to(home, copy=True)


def gradients_of(leaves: Tensors, home: torch.device) -> dict[str, Tensor]:
    return {name: snapshot(leaf.grad, home) for name, leaf in leaves.items() if leaf.grad is not None}


def equal(one: Tensor, other: Tensor) -> bool:
    """As torch.equal, which looks at one element at a time. Tensors that hold NaN may count as either."""
    if one.numel() > _FEW and (one.shape, one.dtype) == (other.shape, other.dtype):
        ones, others = (each.flatten().contiguous().view(torch.uint8) for each in (one, other))
        if numpy.array_equal(ones.numpy(), others.numpy()) if one.is_cpu else torch.equal(ones, others):
            return True
    return torch.equal(one, other)


def _is_the_ops_own_typo(error: Exception, op: Op) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    callers = [getattr(each, "__code__", None) for each in (op.call_function, op.build_module, op.call_module)]
    return isinstance(error, NameError) and frame.f_code in callers


def _note_overwritten(seen: Observation, phase: str, now: Tensors, before: Tensors) -> None:
    for name, tensor in now.items():
        after = tensor.detach().to(before[name].device)
        # A device may itself round what is put on it.
        if not equal(after, before[name]) and not _alike(after, before[name].to(tensor.device).to(after.device)):
            seen.overwritten.setdefault(name, phase)


def _note_overrun(seen: Observation, phase: str, margins: Margins | None) -> None:
    if margins and not seen.overruns and (tensor := margins.overrun()):
        seen.overruns[phase] = tensor


def _alike(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())


def _copy_outputs(outputs: Mapping[str, Any], outlines: Outlines, home: torch.device) -> dict[str, Tensor]:
    for name in outlines:
        if name not in outputs:
            raise NotADropInError(f"it gave no {name}, where the reference gives {', '.join(outlines)}")
        if not isinstance(outputs[name], Tensor):
            raise NotADropInError(f"it returned {type(outputs[name]).__name__} for {name}, not a tensor")
    return {name: snapshot(outputs[name], home) for name in outlines}


def _misshapen(
    outputs: Tensors, outlines: Outlines, device: torch.device, place: Mapping[str, Any]
) -> Iterator[Failure]:
    for name, expected in outlines.items():
        output, shape, failure = outputs[name], expected.shape, functools.partial(Failure, tensor=name, **place)
        if output.shape != shape:
            yield failure(kind="wrong_shape", got=str(list(output.shape)), due=str(list(shape)))
        elif output.device != device:
            yield failure(kind="wrong_device", got=str(output.device), due=str(device))
        elif expected.dtype.is_floating_point and not output.is_floating_point():
            yield failure(kind="not_floating", got=str(output.dtype), due="floating-point values")
