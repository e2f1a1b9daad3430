"""One kernel at one size, ready to be called again and again with nothing but itself inside the clock."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from conformance.checking.checks.ranks import under_ddp
from conformance.checking.subject import NotADropInError, Subject
from conformance.devices.base import Device
from conformance.oracle.problem import Problem
from conformance.results.model import Footprint, Phase
from conformance.torch_compat import storage_id, tree_leaves, tree_map_only

Call = tuple[Any, Sequence[Any], dict[str, Any]]  # a kernel, with its arguments


class Recording(Subject):
    """Notes the calls that the op makes of the kernel, so that the op's own code can be left out from then on."""

    calls: list[Call]

    def reach(self, kernel: Any) -> Any:
        return functools.partial(self._record, kernel)

    def holds(self, tensor: Tensor) -> bool:
        return any(tensor is each for each in self.state.values())

    def _record(self, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        def kept(tensor: Tensor) -> Tensor:
            return tensor if self.holds(tensor) else tensor.detach().clone().requires_grad_(tensor.requires_grad)

        self.calls.append((kernel, *tree_map_only(Tensor, kept, (args, kwargs))))
        return kernel(*args, **kwargs)


class Replay(nn.Module):
    """What DistributedDataParallel wraps. An op with no parameter gets one of one element, to have a reduction."""

    def __init__(self, subject: Recording, where: torch.device) -> None:
        super().__init__()
        self.subject = subject
        self.token = None if subject.problem.named("parameter") else nn.Parameter(torch.zeros(1, device=where))

    def forward(self, replay: Callable[[], list[Any]]) -> list[Any]:
        return replay() if self.token is None else [*replay(), self.token.clone()]


class TimedKernel:
    def __init__(self, kernel: Any, problem: Problem, device: Device) -> None:
        self._problem, self._device, self._where = problem, device, device.activate()
        self._subject = Recording(kernel, problem, self._where)
        self._subject.calls = []
        self._upstream: dict[tuple[object, ...], Tensor] = {}
        fed = {name: problem.tensors[name].to(self._where, copy=True) for name in problem.named("input", "constant")}
        for name in problem.named("input"):
            device.distribute(fed[name])
            fed[name] = fed[name].requires_grad_().clone()
        with problem.allowance.precision.autocasting(device.kind):
            self._subject(fed)
        self._leaves = [each for each in tree_leaves(self._subject.calls) if isinstance(each, Tensor)]
        self._leaves += self._subject.parameters()

    def seconds(self, phase: Phase, watched: Callable[[], AbstractContextManager[object]] | None = None) -> float:
        """Call the kernel once. `watched` is entered when its arguments are ready."""
        with torch.set_grad_enabled(phase != "forward"):
            replay = functools.partial(_replay, self._fresh_calls())
            if phase == "step" and torch.distributed.is_initialized():
                replay = functools.partial(self._parallel, replay)
            upstream = {key: gradient.clone() for key, gradient in self._upstream.items() if phase != "forward"}
            with (watched or contextlib.nullcontext)():
                # A block for each call, or only the first would pay for casting the weights.
                with self._problem.allowance.precision.autocasting(self._device.kind):
                    seconds, returned = self._clocked(replay)
                if phase != "forward":
                    seconds += self._clocked(self._backward(returned, upstream))[0]
        for leaf in self._leaves:
            leaf.grad = None
        return seconds

    def footprint(self, phase: Phase) -> tuple[Footprint, float]:
        """With the seconds that the watched call took."""
        peaks: list[int] = []
        saved: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided:
                saved[storage_id(tensor)] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            seconds = self.seconds(phase, functools.partial(self._device.watch_memory, peaks.append))
        resident = {storage_id(each) for each in (*self._subject.state.values(), *self._leaves)}
        saved_bytes = None if phase == "forward" else sum(saved[key] for key in saved.keys() - resident)
        return Footprint(peak_bytes=max(peaks, default=None), saved_bytes=saved_bytes), seconds

    @functools.cached_property
    def _parallel(self) -> nn.Module:
        self._leaves += (model := Replay(self._subject, self._where)).parameters(recurse=False)
        return under_ddp(model)

    def _fresh_calls(self) -> list[Call]:
        """A kernel may work in place."""
        calls: list[Call] = tree_map_only(
            Tensor, lambda tensor: tensor if self._subject.holds(tensor) else tensor.clone(), self._subject.calls
        )
        return calls

    def _backward(self, returned: object, upstream: dict[tuple[object, ...], Tensor]) -> Callable[[], None]:
        roots = [each for each in tree_leaves(returned) if isinstance(each, Tensor) and each.requires_grad]
        if not roots:
            raise NotADropInError("none of its results has a gradient")
        keys = [(index, root.shape, root.dtype) for index, root in enumerate(roots)]
        for key, root in zip(keys, roots, strict=True):
            if key not in upstream:
                self._upstream[key] = torch.randn_like(root, memory_format=torch.contiguous_format)
                upstream[key] = self._upstream[key].clone()
        return functools.partial(torch.autograd.backward, roots, [upstream[key] for key in keys])

    def _clocked(self, work: Callable[[], object]) -> tuple[float, object]:
        self._device.synchronize()
        started = perf_counter()
        returned = work()
        self._device.synchronize()
        return perf_counter() - started, returned


def _replay(calls: Sequence[Call]) -> list[Any]:
    return [kernel(*args, **kwargs) for kernel, args, kwargs in calls]
