"""Running a kernel once, and writing down all that it did."""

import contextlib
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor

from conformance.api.op import Op
from conformance.devices.cpu import Device
from conformance.judging.global_state import pin_global_state
from conformance.judging.raised import Raised
from conformance.judging.subject import NotADropInError, Subject
from conformance.judging.variant import Variant
from conformance.oracle.problem import DIFFERENTIABLE, Problem
from conformance.workers.messages import Link

_FEW = 4096  # elements


class DeviceLostError(Exception):
    """With the device's error, and what the kernel raised."""


@dataclass
class Observation:
    inputs: Mapping[str, Tensor]
    outputs: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    misshapen: dict[str, str] = field(default_factory=dict)  # output name to what is wrong with it
    overwritten: dict[str, str] = field(default_factory=dict)  # what the kernel wrote to, and in which phase
    raised: Raised | None = None
    complete: bool = False  # every rank got through forward and backward


@dataclass(frozen=True)
class Bench:
    """One kernel, on one rank's device."""

    kernel: Any
    device: Device
    link: Link
    remedy: str | None = None  # the code of a workaround to call it through

    def observe(self, problem: Problem, shapes: Mapping[str, torch.Size], variant: Variant) -> Observation:
        seen, where = Observation(problem.tensors), self.device.activate()
        differentiable = problem.named(*DIFFERENTIABLE)
        with self._charged(seen, "forward", problem, variant):
            subject = Subject(self.kernel, problem, where, self.remedy)
            fed = {name: problem.tensors[name].to(where, copy=True) for name in problem.named("input", "constant")}
            for name in problem.named("input"):
                self.device.distribute(fed[name])
            every = fed | subject.held
            leaves = {name: every[name].requires_grad_(variant.requires_grad(name)) for name in differentiable}
            inputs = {name: variant.lay_out(name, tensor) for name, tensor in fed.items()}
            forward = variant.prepare(subject, inputs)
            with autocast(problem):
                outputs = forward(inputs)
            self.device.synchronize()
            seen.outputs = _copy_outputs(outputs, shapes)
            seen.misshapen = dict(_misshapen(outputs, shapes, where))
            handed = {name: (every | inputs)[name] for name in problem.operands if name not in problem.named("buffer")}
            _note_overwritten(seen, "forward", handed, problem.tensors)
        if not self._all_ranks_go_on(seen):
            return seen
        roots = {name: outputs[name] for name in shapes if outputs[name].requires_grad and name not in every}
        due = {f"{name}.grad": problem.upstream(name, root.shape).to(root.dtype) for name, root in roots.items()}
        upstream = {name: gradient.to(where, copy=True) for name, gradient in due.items()}
        with self._charged(seen, "backward", problem, variant):
            if roots:
                variant.backward(list(roots.values()), list(upstream.values()), leaves)
            self.device.synchronize()
            seen.gradients = {name: snapshot(leaf.grad) for name, leaf in leaves.items() if leaf.grad is not None}
            _note_overwritten(seen, "backward", handed | upstream, problem.tensors | due)
        seen.complete = self._all_ranks_go_on(seen)
        return seen

    @contextlib.contextmanager
    def _charged(self, seen: Observation, phase: str, problem: Problem, variant: Variant) -> Iterator[None]:
        """Whatever happens inside is the kernel's doing: an exception, a crash or a hang."""
        self.link.enter(problem.profile.name, f"{phase} {variant.description}".strip(), variant.recipe)
        try:
            yield
        except NotADropInError as error:
            seen.raised = Raised(phase, f"the kernel is not a drop-in: {error}")
        except Exception as error:
            if _is_the_ops_own_typo(error, problem.op):
                raise
            seen.raised = Raised.of(error, phase, variant.description)
            if lasting := self.device.lasting_error():
                raise DeviceLostError(lasting, f"{seen.raised.message}\n{seen.raised.detail}") from None
        pin_global_state()
        self.link.enter(problem.profile.name, None)

    def _all_ranks_go_on(self, seen: Observation) -> bool:
        """Ranks stop together, or the rest would wait in a collective for ever."""
        trouble = seen.raised.message if seen.raised else next(iter(seen.misshapen.values()), None)
        return all(self.link.gather(trouble is None, trouble))


def autocast(problem: Problem) -> contextlib.AbstractContextManager[Any]:
    precision = problem.precision
    return torch.autocast(precision.device, precision.autocast) if precision.autocast else contextlib.nullcontext()


def snapshot(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().to("cpu", copy=True)


def equal(one: Tensor, other: Tensor) -> bool:
    """As torch.equal, which looks at one element at a time. Tensors that hold NaN may count as either."""
    if one.numel() > _FEW and (one.shape, one.dtype) == (other.shape, other.dtype):
        ones, others = (each.flatten().contiguous().view(torch.uint8).numpy() for each in (one, other))
        if numpy.array_equal(ones, others):
            return True
    return torch.equal(one, other)


def _is_the_ops_own_typo(error: Exception, op: Op) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    callers = [getattr(each, "__code__", None) for each in (op.call_function, op.build_module, op.call_module)]
    return isinstance(error, NameError) and frame.f_code in callers


def _note_overwritten(seen: Observation, phase: str, now: Mapping[str, Tensor], before: Mapping[str, Tensor]) -> None:
    for name, tensor in now.items():
        held = tensor.detach().cpu()
        # A device may itself round what is put on it.
        if not equal(held, before[name]) and not equal(held, before[name].to(tensor.device).cpu()):
            seen.overwritten.setdefault(name, phase)


def _copy_outputs(outputs: Mapping[str, Any], shapes: Mapping[str, torch.Size]) -> dict[str, Tensor]:
    for name in shapes:
        if not isinstance(outputs.get(name), Tensor):
            raise NotADropInError(f"it returned {type(outputs.get(name)).__name__} for {name}, not a tensor")
    return {name: snapshot(outputs[name]) for name in shapes}


def _misshapen(
    outputs: Mapping[str, Tensor], shapes: Mapping[str, torch.Size], device: torch.device
) -> Iterator[tuple[str, str]]:
    for name, shape in shapes.items():
        output = outputs[name]
        if output.shape != shape:
            yield name, f"{name} has shape {list(output.shape)}, due {list(shape)}"
        elif output.device != device:
            yield name, f"{name} is on {output.device}, due {device}"
        elif not output.is_floating_point():
            yield name, f"{name} holds {output.dtype}, due floating-point values"
