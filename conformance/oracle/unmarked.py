"""One imagined sound kernel, for a reference that has no `store` marks. docs/oracle.md gives the rules."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from conformance.oracle.chance import drawn
from conformance.oracle.kinks import Decider, TruthsSide
from conformance.oracle.operators import SOFTMAXES, THROUGH_ONE, TIMES_THROUGH_ONE, Traits
from conformance.oracle.rounding import UNIT_ROUNDOFF, round_on_grid_
from conformance.oracle.widening import Wide
from conformance.spec import policy
from conformance.spec.formats import BF16, FLOAT8, FP16, FP32, NumberFormat, is_narrow
from conformance.spec.op import Floor

_HALVES = {FP16.dtype: FP16, BF16.dtype: BF16}
_FLOAT8 = {each.dtype: each for each in FLOAT8}


class Rounding(TruthsSide):
    def __init__(
        self,
        floor: Floor,
        working: Sequence[NumberFormat],
        device: str,
        deciders: list[Decider],
        seed: int,
        number: int,
    ) -> None:
        super().__init__(torch.float32, device, deciders)
        self._stepwise, self._halves = floor == "stepwise", [each for each in working if each != FP32]
        self._chance = torch.Generator().manual_seed(seed + number)
        self._fp32_grid = 2 ** -torch.rand((), generator=self._chance).item()
        # The first draw keeps the real grid, where equal values err alike and near ones become equal.
        self._grid = self._fp32_grid if number else 1.0

    def stored(self, operand: Tensor) -> None:
        """The kernel may round this operand before it starts."""
        if isinstance(operand, Wide) and self._halves:
            self._round_(operand.held, self._halves)
            operand.origin.rounded = True

    def entering(self, traits: Traits, tensor: Wide, operands: Sequence[Wide], *, written: bool) -> Tensor:
        origin, held = tensor.origin, tensor.held
        is_state = traits.updates_state and tensor is not operands[0]
        if traits.decides and tensor.dtype in _HALVES and not (origin.given or origin.rounded or origin.whole):
            # Even a fused kernel may decide by a value that it has stored.
            return self._round_(held if written else held.clone(), [_HALVES[tensor.dtype]])
        if traits.exact or traits.random or is_state or held.is_complex():
            return held
        if self._halves:
            is_product = traits.multiplies and (traits.name != "mul" or sum(each.dim() > 0 for each in operands) > 1)
            if is_product and not (origin.given or origin.statistic or origin.rounded):
                return self._round_(held if written else held.clone(), self._halves)
            return held
        # Another order of summation, or another formula, moves an fp32 result as far as this does.
        roundoffs = (
            policy.FP32_JITTER if traits.pointwise else max(policy.FP32_JITTER, math.sqrt(max(held.shape, default=1)))
        )
        if not written and (origin.given or roundoffs > policy.FP32_JITTER):
            return self._shake_(held.clone(), roundoffs)
        return held

    def encoding(self, tensor: Wide) -> Tensor:
        """A kernel may store a value before it quantises it. An exact tie may go either way."""
        origin, held = tensor.origin, tensor.held.clone()
        if self._halves and not (origin.given or origin.statistic):
            self._round_(held, self._halves)
        return self._shake_(held, policy.FP32_JITTER)

    def leaving(self, traits: Traits, result: Wide, operands: Sequence[Wide], *, is_statistic: bool) -> None:
        held, half = result.held, _HALVES.get(result.dtype)
        if traits.random or (result.origin.whole and not is_narrow(result.dtype) and _fits(held, result.dtype)):
            return
        if held.is_complex():
            if not (traits.exact or held.is_conj()):
                self._shake_(torch.view_as_real(held), policy.FP32_JITTER)
            return
        if traits.name in THROUGH_ONE or traits.name in TIMES_THROUGH_ONE:
            held.add_(self._noise(held) * (operands[0].held if traits.name in TIMES_THROUGH_ONE else 1))
        if traits.name in SOFTMAXES and held.numel():
            self._recompute_(traits, held)
        if float8 := _FLOAT8.get(result.dtype):  # on its way into a product, where kernels scale it as they like
            if not result.origin.given or any(each.dtype != result.dtype for each in operands):
                held.copy_(float8.nearest(held * self._grid) / self._grid)
            return
        narrows = any(each.dtype != result.dtype for each in operands)
        if traits.exact and not (narrows and traits.name in ("_to_copy", "copy")):
            return
        sums_gradients = self.in_backward and traits.name == "add"
        if self._stepwise and half and not (is_statistic or sums_gradients):
            if not (traits.exact and result.origin.given and _fits(held, result.dtype)):
                self._round_(held, [half])
                result.origin.rounded = self._halves == [half]
        elif not traits.exact:
            self._shake_(held, policy.FP32_JITTER)

    def _recompute_(self, traits: Traits, held: Tensor) -> None:
        noise = self._noise(self.exponents) * self.exponents.clamp(max=policy.LARGEST_SCORE)
        held.add_(noise if traits.name == "_log_softmax" else noise * held)

    def _noise(self, like: Tensor) -> Tensor:
        width = policy.FP32_FUNCTION_ERROR * UNIT_ROUNDOFF
        return drawn(torch.rand, like.shape, like.device, self._chance).sub_(0.5).mul_(width)

    def _round_(self, held: Tensor, halves: Sequence[NumberFormat]) -> Tensor:
        digits = min(each.digits for each in halves)
        return round_on_grid_(held, digits, self._grid, fp16_subnormals=FP16 in halves)

    def _shake_(self, held: Tensor, roundoffs: float) -> Tensor:
        return round_on_grid_(held, FP32.digits - round(math.log2(roundoffs)), self._fp32_grid)


def _fits(held: Tensor, dtype: torch.dtype) -> bool:
    """An operand that is cast up and back down again loses nothing."""
    return torch.equal(held.to(dtype).float(), held)
