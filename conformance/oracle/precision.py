"""What a cell's dtypes and an op's dtype rule allow."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from conformance.api.dtype_rule import DtypeRule, Policy
from conformance.matrix.cell import Cell

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_NAMES = {dtype: name for name, dtype in DTYPES.items()} | {torch.float64: "fp64"}


def dtype_name(dtype: torch.dtype) -> str:
    return _NAMES.get(dtype, str(dtype).removeprefix("torch."))


def ulp(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The spacing of `dtype` at each of the fp64 `values`, subnormals counted."""
    info = torch.finfo(dtype)
    exponent_bits = values.abs().clamp_(min=info.smallest_normal).view(torch.int64).bitwise_and_(0x7FF0 << 48)
    return exponent_bits.view(torch.float64).mul_(info.eps)


@dataclass(frozen=True)
class Precision:
    a: torch.dtype
    b: torch.dtype
    autocast: torch.dtype | None
    rule: DtypeRule
    device: str

    @classmethod
    def of(cls, cell: Cell, rule: DtypeRule) -> "Precision":
        a, _, b = cell.dtype.partition("+")
        return cls(DTYPES[a], DTYPES[b or a], DTYPES.get(cell.autocast), rule, cell.device)

    @property
    def policy(self) -> Policy:
        if self.autocast is None:
            return "input"
        # Other accelerators' autocast lists are modelled on CUDA's.
        return self.rule.autocast.get(self.device, self.rule.autocast.get("cuda", "input"))

    @property
    def lowered(self) -> torch.dtype | None:
        """The dtype that autocast casts this op's operands to, if it does."""
        return self.autocast if self.policy in ("lower", "promote") else None

    @cached_property
    def working(self) -> tuple[torch.dtype, ...]:
        """The coarsest dtypes in play. With both halves, bf16 limits the digits and fp16 the range."""
        halves = tuple(half for half in (torch.bfloat16, torch.float16) if half in (self.a, self.b, self.lowered))
        return halves or (torch.float32,)

    @property
    def largest_operand(self) -> float:
        """The largest number that stays finite in every working dtype."""
        return 65280.0 if len(self.working) > 1 else torch.finfo(self.working[0]).max

    def output_dtypes(self, operands: Mapping[str, Tensor]) -> set[torch.dtype]:
        allowed = {self.a}
        allowed |= {torch.promote_types(self.a, operands[n].dtype) for n in self.rule.promotes_with if n in operands}
        if self.lowered:
            allowed.add(self.lowered)
        # A kernel written to one device's fp32 policy is not wrong for keeping it on another.
        upcasts = self.autocast is not None and "fp32" in self.rule.autocast.values()
        if self.rule.loss or upcasts or self.policy == "promote":
            allowed.add(torch.float32)
        return allowed

    def gradient_dtypes(self, operand: torch.dtype) -> set[torch.dtype]:
        """What backward may return for an operand: nothing coarser than it, unless autocast made it so."""
        return {operand, self.lowered or operand, torch.float32, torch.float64}

    def largest_output(self, returned: torch.dtype) -> float:
        """Beyond this an output may be inf. An fp32 policy exists to prevent just that."""
        return torch.finfo(torch.float32 if self.policy == "fp32" else returned).max

    def largest_gradient(self, operand: torch.dtype) -> float:
        return min(torch.finfo(dtype).max for dtype in (operand, *self.working))
