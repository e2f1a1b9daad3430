"""How an op that was made from a plain reference answers what the suite asks of any op."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from conformance.deriving.axes import batched
from conformance.deriving.calls import Calls
from conformance.deriving.operands import Operands
from conformance.deriving.options import RESULT_DTYPE
from conformance.spec.op import Op, Operand, Profile
from conformance.spec.space import Space


@dataclass(frozen=True, kw_only=True)
class DerivedOp(Op):
    calls: Calls
    given: Operands
    derive: Callable[[Any, str], Op]  # again, for a kernel and a device
    in_place: Collection[str]
    find_space: Callable[[], Space]
    find_nan: Callable[[], Collection[tuple[str, str]]] = tuple
    may_regroup: bool = False  # other sizes than the example's are asked for

    plain: Any = field()
    dtypes_follow_reference: bool = True
    own_dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)
    captured: Mapping[str, Sequence[Tensor]] = field(default_factory=dict)
    unshared: Collection[str] = ()
    random: int = 0
    seeds: Sequence[str] = ()
    has_lengths: bool = False
    is_shrunk: bool = False
    masks_whole_rows: bool = False
    few_rows: Mapping[str, int] = field(default_factory=dict)
    gaps: Mapping[str, str] = field(default_factory=dict)
    leads: Mapping[str, str] = field(default_factory=dict)
    dropped: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    to_allow_writes: str = "pass in_place=[{name!r}]"

    def for_kernel(self, load: Callable[[], Any], device: str) -> Op:
        """Its operands depend on what it shares with the kernel, and its dtypes on the device."""
        return self.derive(load(), device)

    def is_module(self, kernel: Any) -> bool:
        return isinstance(kernel, nn.Module | type)

    def call(
        self,
        kernel: Any,
        reach: Callable[[Any], Any],
        p: Profile,
        tensors: Mapping[str, Tensor],
        buffers: Sequence[str],
    ) -> Mapping[str, Any]:
        return self.calls.kernel(kernel, reach, p, tensors)

    def lend(self, kernel: Any, tensors: Mapping[str, Tensor]) -> None:
        self.calls.lend(kernel, tensors)

    def writable(self, operands: Mapping[str, Operand]) -> Collection[str]:
        return self.in_place

    def free(self, operands: Mapping[str, Operand]) -> Collection[str]:
        return [name for name in self.given.unstructured if name not in self.given.patterns]

    def expandable(self, operands: Mapping[str, Operand]) -> Sequence[str]:
        fed = (
            n for n, each in operands.items() if each.role in ("input", "constant") and each.value.is_floating_point()
        )
        return [name for name in fed if name not in (*self.in_place, *self.given.fixed, *self.given.patterns)]

    def loose_weights(self, operands: Mapping[str, Operand]) -> Sequence[str]:
        return []

    def batch(self, p: Profile, operands: Mapping[str, Operand], *, is_asked_for: bool) -> tuple[int, list[str]]:
        names = batched(self.given) if (self.may_regroup or is_asked_for) and not self.random else []
        return len(operands[names[0]].value) if names else 0, names

    def other_values(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return self.given.other_values(tensors)

    def outside_domain(self, tensors: Mapping[str, Tensor]) -> Mapping[str, str]:
        return self.given.outside_domain(tensors)

    def space(self) -> Space:
        return self.find_space()

    def results_with_nan(self) -> Collection[tuple[str, str]]:
        return self.find_nan()

    def may_hold_garbage(self, operands: Mapping[str, Operand]) -> Sequence[str]:
        floats = (name for name, each in self.given.resizable.items() if each.is_floating_point())
        return [name for name in floats if name not in self.given.fixed and name not in self.given.patterns]

    def written(self, operands: Mapping[str, Operand]) -> Collection[str]:
        return {*self.calls.effects.written, *self.given.outputs}

    def dtypes_asked_for(self, profile: Profile) -> Collection[torch.dtype]:
        options = self.given.options.items()
        values = (profile.settings.get(f"{n}.option", it) for n, it in options if re.search(RESULT_DTYPE, n.lower()))
        return [each for each in values if isinstance(each, torch.dtype)]

    def control(self) -> Any:
        return self.calls.control()
