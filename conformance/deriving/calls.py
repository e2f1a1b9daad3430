"""Calling a plain reference and its kernels on an op's operands, and naming what they return."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from conformance.deriving.example import signature_of
from conformance.deriving.modules import Loan, match_state, module_of
from conformance.deriving.operands import Operands
from conformance.deriving.trees import leaves
from conformance.spec.op import Profile

Tensors = Mapping[str, Tensor]


class Calls:
    """It borrows the user's modules, and the gradients of what a kernel closes over, until it is closed."""

    def __init__(self, reference: Any, owner: nn.Module | None, operands: Operands, build_with: Sequence[Any]) -> None:
        """`owner` is the module whose state is among the operands."""
        self._reference, self._owner, self._operands, self._build_with = reference, owner, operands, build_with
        self.results: Collection[str] | None = None  # the reference's, once they are known
        self._loans: dict[int, Loan] = {}
        self._instances: dict[type, Any] = {}
        self._gradients: dict[Tensor, Tensor | None] = {}
        parameters = signature_of(reference).values()
        takes_out = not parameters or any(each.name == "out" or each.kind == each.VAR_KEYWORD for each in parameters)
        self._withheld = [] if takes_out else ["out"]

    def close(self) -> None:
        for loan in self._loans.values():
            loan.close()
        for tensor, gradient in self._gradients.items():
            tensor.grad = gradient

    def control(self) -> Any:
        self.close()
        return copy.deepcopy(self._reference)

    def reference(self, p: Profile, /, **tensors: Tensor) -> dict[str, Tensor]:
        """An operand is among its results if it changes that operand in the example."""
        watched = [*self._operands.in_place, *self._operands.buffers]
        before = {name: tensors[name].detach().clone() for name in watched if self.results is None}
        returned = self._call(self._reference, self.lend(self._owner, tensors), p, tensors, self._withheld)
        changed = self.results or [name for name, was in before.items() if not torch.equal(was, returned[name])]
        return {
            name: each if isinstance(each, Tensor) else torch.tensor(each)
            for name, each in returned.items()
            if isinstance(each, Tensor | int | float) and (name in changed or name not in watched)
        }

    def kernel(self, kernel: Any, reach: Callable[[Any], Any], p: Profile, tensors: Tensors) -> dict[str, Any]:
        kernel, device = self._instance(kernel), self._operands.device_of(tensors)
        tensors = {name: each.cpu() if name in self._operands.on_host else each for name, each in tensors.items()}
        ours = {each.grad_fn for each in tensors.values()}
        outputs = self._call(
            reach(kernel), self.lend(kernel, tensors), p, tensors, self._withheld * (kernel is self._reference)
        )
        self._spare_others_gradients(outputs, tensors, ours)
        missing, written = [name for name in self.results or () if outputs.get(name) is None], self._operands.in_place
        if outputs["output"] is None and len(missing) <= len(written):  # it leaves its results in its arguments
            outputs |= {name: tensors[argument] for name, argument in zip(missing, written, strict=False)}
        numbers = {name: each for name, each in outputs.items() if isinstance(each, int | float)}
        return outputs | {name: torch.tensor(each, device=device) for name, each in numbers.items()}

    def lend(self, kernel: Any, tensors: Tensors) -> tuple[nn.Module | None, dict[str, str]]:
        """The module whose state is among `tensors` now holds them. With it comes the path of each."""
        operands, module = self._operands, module_of(self._instance(kernel))
        if (module := self._owner if module is None else module) is None:
            return None, {}
        if id(module) not in self._loans:
            self._loans[id(module)] = Loan(module)
        loan = self._loans[id(module)]
        paths = {operands.of_state[name]: path for name, path in match_state(operands.state, loan.own).items()}
        loan.hold({path: tensors[name] for name, path in paths.items()}, operands.device_of(tensors))
        return module, paths

    def _instance(self, kernel: Any) -> Any:
        if isinstance(kernel, type) and kernel not in self._instances:
            self._instances[kernel] = kernel(*self._build_with)
        return self._instances[kernel] if isinstance(kernel, type) else kernel

    def _call(
        self,
        function: Any,
        lent: tuple[nn.Module | None, dict[str, str]],
        p: Profile,
        tensors: Tensors,
        without: Collection[str] = (),
    ) -> dict[str, Any]:
        """Its results by name, with the arguments and buffers that it may have changed."""
        operands, (module, paths) = self._operands, lent
        example, numbers = operands.arguments_at(p)
        returned = example.call(function, tensors, numbers, without)
        # Looked up afresh, since a module may rebind a buffer rather than update it.
        now = {} if module is None else dict([*module.named_parameters(), *module.named_buffers()])
        written = {name: tensors[name] for name in operands.in_place}
        written |= {name: now[paths[name]].clone() for name in operands.buffers if name in paths}
        return {"output": returned, **leaves(returned, "output"), **written}

    def _spare_others_gradients(self, outputs: Mapping[str, Any], tensors: Tensors, ours: set[Any]) -> None:
        """Backward also reaches the tensors that the kernel closes over, whose gradients are the caller's."""
        pending = [each.grad_fn for each in outputs.values() if isinstance(each, Tensor)]
        while pending:
            if (node := pending.pop()) is not None and node not in ours:
                ours.add(node)
                pending += [earlier for earlier, _ in node.next_functions]
                leaf = getattr(node, "variable", None)
                if leaf is not None and leaf not in self._gradients and leaf not in set(tensors.values()):
                    self._gradients[leaf], leaf.grad = leaf.grad, None
