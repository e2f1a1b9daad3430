"""What a precision and an op's dtype rule allow a kernel on one device."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from conformance.spec.dtype_rule import DtypeRule, Policy
from conformance.spec.formats import FP32, NumberFormat
from conformance.spec.precision import Precision

_LARGEST_IN_BOTH_HALVES = 65280.0


@dataclass(frozen=True)
class Allowance:
    precision: Precision
    rule: DtypeRule
    device: str

    @property
    def policy(self) -> Policy:
        return "input" if self.precision.autocast is None else self.rule.policy_on(self.device)

    @property
    def lowered(self) -> NumberFormat | None:
        """The format that autocast casts this op's operands to, if it does."""
        return self.precision.autocast if self.policy in ("lower", "promote") else None

    @cached_property
    def working(self) -> tuple[NumberFormat, ...]:
        """The coarsest formats that this op may use."""
        return replace(self.precision, autocast=self.lowered).working

    @property
    def largest_operand(self) -> float:
        """The largest number that stays finite in every working format."""
        return _LARGEST_IN_BOTH_HALVES if len(self.working) > 1 else self.working[0].largest

    @property
    def may_upcast(self) -> bool:
        """A kernel written to one device's fp32 policy is not wrong for keeping it on another."""
        return self.precision.autocast is not None and "fp32" in self.rule.autocast.values()

    def output_dtypes(self, operands: Mapping[str, Tensor]) -> set[torch.dtype]:
        given = self.precision.inputs.dtype
        allowed = {given, (self.lowered or self.precision.inputs).dtype}
        allowed |= {torch.promote_types(given, operands[n].dtype) for n in self.rule.promotes_with if n in operands}
        if self.rule.loss or self.may_upcast or self.policy == "promote":
            allowed.add(torch.float32)
        return allowed

    def dtypes_beside(self, reference: torch.dtype) -> set[torch.dtype]:
        """For an op with no rule of its own: a plain reference's dtype, and those that a rule would allow as well."""
        given = self.precision.inputs.dtype
        # A reference may have been widened to be accurate, but one that narrows its result means it.
        narrows = reference.itemsize < given.itemsize and not self.lowered
        allowed = {reference} if narrows else {reference, given, (self.lowered or self.precision.inputs).dtype}
        if self.rule.loss or (self.precision.autocast and not self.lowered):
            allowed.add(torch.float32)
        return allowed

    def gradient_dtypes(self, operand: torch.dtype) -> set[torch.dtype]:
        """What backward may return for an operand: nothing coarser than it, unless autocast made it so."""
        return {operand, self.lowered.dtype if self.lowered else operand, torch.float32, torch.float64}

    def largest_output(self, returned: torch.dtype) -> float:
        """Beyond this an output may be inf. An fp32 policy exists to prevent just that."""
        return FP32.largest if self.policy == "fp32" or not returned.is_floating_point else torch.finfo(returned).max

    def largest_gradient(self, operand: torch.dtype) -> float:
        return min(torch.finfo(operand).max, *(each.largest for each in self.working))
