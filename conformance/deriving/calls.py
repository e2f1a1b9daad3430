"""Calling a plain reference and its kernels on an op's operands, and naming their results."""

import copy
import enum
import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from conformance.deriving.captured import Gradients, finder_of_captured
from conformance.deriving.modules import Holder, end_loan, module_of, state_of, with_strides
from conformance.deriving.operands import Operands
from conformance.deriving.trees import leaves
from conformance.deriving.writes import NUMBERS, is_result, watch_for_writes
from conformance.oracle.widening import Wide
from conformance.spec.op import Profile

Tensors = Mapping[str, Tensor]
_LABELS = (str, bytes, enum.Enum, type, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


@dataclass(frozen=True)
class Effects:
    """What one call of the reference was seen to do."""

    written: Collection[str] = ()  # in its arguments and its module
    captured: Collection[Tensor] = ()
    unreadable: Collection[str] = ()  # among its results
    changes_its_module: bool = False


class Calls:
    """It borrows the user's modules, and the gradients of what a kernel closes over, until it is closed."""

    def __init__(self, reference: Any, kernel: Any, operands: Operands) -> None:
        self._reference, self._kernel, self._operands = reference, kernel, operands
        self.effects = Effects()
        self.results: Collection[str] = ()  # the reference's, on the example
        self._gradients = Gradients(operands.standing_for)
        holder = operands.state.kernel
        own = state_of(holder.module) if holder.module is not None else {}
        self._own = {name: own[path] for path, name in holder.lent.items()}

    def close(self) -> None:
        end_loan()
        self._gradients.close()

    def control(self) -> Any:
        self.close()
        return copy.deepcopy(self._reference)

    def observe(self, p: Profile, /, **tensors: Tensor) -> dict[str, Tensor]:
        """As `reference`, and it finds the `effects`."""
        holder = self._operands.state.reference
        arguments = self._prepared(holder, p, tensors)
        module = [dict(vars(each)) for each in (holder.module.modules() if holder.module is not None else ())]
        writes = watch_for_writes(lambda: self._reachable(holder, arguments))
        attributes, captured_behind = leaves(module, ""), finder_of_captured(tensors.values())
        results = leaves(self._operands.example.call(self._reference, arguments, self._operands.kernel_only), "output")
        written = writes()
        now = leaves([vars(each) for each in (holder.module.modules() if holder.module is not None else ())], "")
        self.effects = Effects(
            list(written),
            captured_behind([*results.values(), *self._reachable(holder, arguments).values()]),
            [
                f"{name}, a {type(it).__name__}"
                for name, it in results.items()
                if not (is_result(it) or isinstance(it, _LABELS))
            ],
            any(name in holder.paths for name in written)
            or any(it is not attributes.get(at) for at, it in now.items()),
        )
        return _as_tensors(results | written)

    def reference(self, p: Profile, /, **tensors: Tensor) -> dict[str, Tensor]:
        operands, holder = self._operands, self._operands.state.reference
        arguments = self._prepared(holder, p, tensors)
        writes = watch_for_writes(lambda: self._open_to_writes(p, arguments))
        returned = operands.example.call(self._reference, arguments, operands.kernel_only)
        # Asked to work in place, a kernel need only return the same.
        optional = set(map(id, leaves(returned, "").values())) if p.asks_for_writes else ()
        written = {name: each for name, each in writes().items() if id(each) not in optional}
        return _as_tensors(self._results(returned, holder, arguments, tensors) | written)

    def kernel(self, kernel: Any, reach: Callable[[Any], Any], p: Profile, tensors: Tensors) -> dict[str, Any]:
        operands, holder, device = self._operands, self._holder_of(kernel), self._operands.device_of(tensors)
        tensors = {name: each.cpu() if name in operands.on_host else each for name, each in tensors.items()}
        for name, own in self._own.items() if kernel is self._kernel else ():
            vars(tensors[name]).update(vars(own))
            if (relaid := with_strides(tensors[name], own.stride())) is not tensors[name]:
                tensors[name].data = relaid  # behind autograd's back, so that it keeps its gradient
        self._gradients.operands, captured_behind = tensors, finder_of_captured(tensors.values())
        function = operands.instance() if kernel is self._kernel else kernel
        arguments = self._prepared(holder, p, tensors)
        args, kwargs = operands.example.spread(function, arguments, operands.kernel_only * (kernel is self._reference))
        open_to_writes = functools.partial(self._open_to_writes, p, arguments)
        writes = watch_for_writes(lambda: {name: it for name, it in open_to_writes().items() if name not in tensors})
        outputs = self._results(reach(function)(*args, **kwargs), holder, arguments, tensors)
        # Its operands count as written, since the reference may have written to any.
        outputs |= {name: it for name, it in open_to_writes().items() if name in tensors} | writes()
        self._gradients.watch(captured_behind(outputs.values()))
        missing = [name for name in self.results if outputs.get(name) is None]
        if outputs["output"] is None and len(missing) <= len(operands.in_place):  # its results are in its arguments
            outputs |= {name: tensors[argument] for name, argument in zip(missing, operands.in_place, strict=False)}
        return outputs | _as_tensors(
            {name: each for name, each in outputs.items() if isinstance(each, NUMBERS)}, device
        )

    def lend(self, kernel: Any, tensors: Tensors) -> None:
        """The kernel goes on with the call that had these operands."""
        self._gradients.operands = tensors
        self._hold(self._holder_of(kernel), tensors)

    def _holder_of(self, kernel: Any) -> Holder:
        """Any other than the one that the op was derived for is the reference, or a copy of it."""
        state, module = self._operands.state, module_of(kernel)
        if kernel is self._kernel:
            return state.kernel
        return state.reference if module is None else replace(state.reference, module=module)

    def _hold(self, holder: Holder, tensors: Tensors) -> None:
        """A module that changes itself starts each call from the same state."""
        updated = {name: tensors[name].clone() for name in self.effects.written if name in holder.lent.values()}
        afresh = (
            self.effects.changes_its_module
            or bool(holder.views)
            or any(isinstance(each, Wide) for each in tensors.values())
        )
        holder.hold({**tensors, **updated}, self._operands.device_of(tensors), afresh=afresh)

    def _prepared(self, holder: Holder, p: Profile, tensors: Tensors) -> dict[str, Any]:
        self._hold(holder, tensors)
        return self._operands.arguments_at(p, tensors)

    def _results(self, returned: Any, holder: Holder, arguments: Mapping[str, Any], tensors: Tensors) -> dict[str, Any]:
        """What a call has returned, and what it has left where the reference writes on the example."""
        after = self._reachable(holder, arguments) if self.effects.written else {}
        written = {name: after[name] for name in self.effects.written if name in after}
        for name in written.keys() & holder.paths.keys():
            is_own = holder.paths[name] not in holder.lent and written[name].is_floating_point()
            written[name] = written[name].detach().to(tensors[name].dtype if is_own else written[name].dtype, copy=True)
        return {"output": returned, **leaves(returned, "output"), **written}

    def _open_to_writes(self, p: Profile, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Under other options, the reference may write to more than on the example."""
        given = {name: it for name, it in arguments.items() if p.has_other_options and name not in p.invented}
        return self._operands.example.leaves_of(given)

    def _reachable(self, holder: Holder, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Looked up afresh, since a callee may rebind a tensor rather than update it."""
        state = state_of(holder.module) if holder.module is not None else {}
        weights = {name: state[path] for name, path in holder.paths.items() if path in state}
        return self._operands.example.leaves_of(arguments) | weights


def _as_tensors(values: Mapping[str, Any], device: torch.device | None = None) -> dict[str, Tensor]:
    return {
        name: each if isinstance(each, Tensor) else torch.tensor(each, device=device)
        for name, each in values.items()
        if is_result(each)
    }
