"""One imagined sound kernel, for a reference that has no `store` marks. docs/method/oracle.md gives the rules."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from conformance.oracle.kinks import Decider, TruthsSide
from conformance.oracle.operators import SOFTMAXES, THROUGH_ONE, TIMES_THROUGH_ONE, Traits
from conformance.oracle.random_tensors import drawn
from conformance.oracle.rounding import UNIT_ROUNDOFF, round_on_grid_, shake
from conformance.oracle.widening import Wide
from conformance.spec import policy
from conformance.spec.formats import BF16, FLOAT8, FP16, FP32, NumberFormat, is_narrow
from conformance.spec.op import Floor

_HALVES = {FP16.dtype: FP16, BF16.dtype: BF16}
_LAST_STEPS = 4  # roundoffs, by which the last additions of a sum and its division move it
_FLOAT8 = {each.dtype: each for each in FLOAT8}


class Rounding(TruthsSide):
    rounds_thresholds = True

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
        self._generator = torch.Generator().manual_seed(seed + number)
        self._fp32_grid = 2 ** -torch.rand((), generator=self._generator).item()
        # The first draw keeps the real grid, where equal values err alike and near ones become equal.
        self._grid = self._fp32_grid if number else 1.0

    def stored(self, operand: Tensor) -> None:
        """The kernel may round this operand before it starts."""
        if isinstance(operand, Wide) and self._halves:
            self._round_(operand.wide_data, self._halves)
            operand.origin.rounded = True

    def entering(self, traits: Traits, tensor: Wide, operands: Sequence[Wide], *, written: bool) -> Tensor:
        origin, wide_data = tensor.origin, tensor.wide_data
        is_state = traits.updates_state and tensor is not operands[0]
        if traits.decides and tensor.dtype in _HALVES and not (origin.given or origin.rounded or origin.whole):
            # Even a fused kernel may decide by a value that it has stored.
            return self._round_(wide_data if written else wide_data.clone(), [_HALVES[tensor.dtype]])
        if traits.exact or traits.random or is_state or wide_data.is_complex():
            return wide_data
        if traits.saves_statistics and tensor is operands[0] and not written:
            # The mean of equal values is not quite their value, and a norm magnifies the difference.
            wide_data = shake(wide_data, policy.FP32_JITTER, self._generator)
        if self._halves:
            is_product = traits.multiplies and (traits.name != "mul" or sum(each.dim() > 0 for each in operands) > 1)
            if is_product and not (origin.given or origin.statistic or origin.rounded):
                return self._round_(wide_data if written else wide_data.clone(), self._halves)
            return wide_data
        # Another order of summation, or another formula, moves an fp32 result as far as this does.
        roundoffs = (
            policy.FP32_JITTER
            if traits.pointwise
            else max(policy.FP32_JITTER, math.sqrt(max(wide_data.shape, default=1)))
        )
        if not written and (origin.given or roundoffs > policy.FP32_JITTER):
            return self._shake_(wide_data.clone(), roundoffs)
        return wide_data

    def encoding(self, tensor: Wide) -> Tensor:
        """A kernel may store a value before it quantises it. An exact tie may go either way."""
        origin, wide_data = tensor.origin, tensor.wide_data.clone()
        if self._halves and not (origin.given or origin.statistic):
            self._round_(wide_data, self._halves)
        return self._shake_(wide_data, policy.FP32_JITTER)

    def leaving(self, traits: Traits, result: Wide, operands: Sequence[Wide], *, is_statistic: bool) -> None:
        wide_data, half = result.wide_data, _HALVES.get(result.dtype)
        if traits.random or (result.origin.whole and not is_narrow(result.dtype) and _fits(wide_data, result.dtype)):
            return
        if wide_data.is_complex():
            if not (traits.exact or wide_data.is_conj()):
                self._shake_(torch.view_as_real(wide_data), policy.FP32_JITTER)
            return
        if traits.name in THROUGH_ONE or traits.name in TIMES_THROUGH_ONE:
            wide_data.add_(self._noise(wide_data) * (operands[0].wide_data if traits.name in TIMES_THROUGH_ONE else 1))
        if traits.name == "elu_backward" and self._halves:  # from its stored output, as PyTorch's is in place
            slope = (wide_data / operands[0].wide_data).nan_to_num_(1, 1, 1)
            wide_data.copy_(operands[0].wide_data * (self._round_(slope - 1, self._halves) + 1))
        if traits.name in SOFTMAXES and wide_data.numel():
            self._recompute_(traits, wide_data)
        if traits.name == "_softmax_backward_data" and operands[0].origin.computed and result.numel():
            self._from_a_stored_output_(wide_data, *(each.wide_data for each in operands))
        if float8 := _FLOAT8.get(result.dtype):  # on its way into a product, where kernels scale it as they like
            if not result.origin.given or any(each.dtype != result.dtype for each in operands):
                wide_data.copy_(float8.nearest(wide_data * self._grid) / self._grid)
            return
        narrows = any(each.dtype != result.dtype for each in operands)
        if traits.exact and not (narrows and traits.name in ("_to_copy", "copy")):
            return
        sums_gradients = self.in_backward and traits.name == "add"
        if self._stepwise and half and not (is_statistic or sums_gradients):
            if not (traits.exact and result.origin.given and _fits(wide_data, result.dtype)):
                self._round_(wide_data, [half])
                result.origin.rounded = self._halves == [half]
        elif not traits.exact:
            self._shake_(wide_data, policy.FP32_JITTER)
        if traits.name in ("mean", "sum") and not self.in_backward:  # on a grid, that of equal values would be exact
            wide_data.copy_(shake(wide_data, _LAST_STEPS, self._generator))

    def _recompute_(self, traits: Traits, wide_data: Tensor) -> None:
        noise = self._noise(self.exponents) * self.exponents.clamp(max=policy.LARGEST_SCORE)
        wide_data.add_(noise if traits.name == "_log_softmax" else noise * wide_data)

    def _from_a_stored_output_(self, wide_data: Tensor, upstream: Tensor, probabilities: Tensor) -> None:
        """Flash attention takes each row's sum from its stored output, and works the probabilities out again."""
        typical = upstream.abs().median(-1, keepdim=True).values.nan_to_num_(0, 0, 0)
        scores = self.exponents.clamp(max=policy.LARGEST_SCORE) if self.exponents.shape == typical.shape else 0
        error = max((it.eps for it in self._halves), default=0) + scores * policy.FP32_FUNCTION_ERROR * UNIT_ROUNDOFF
        size = typical * probabilities.norm(dim=-1, keepdim=True).clamp_(max=1) * error
        wide_data.addcmul_(probabilities, size * (drawn(torch.rand, size.shape, size.device, self._generator) - 0.5))

    def _noise(self, like: Tensor) -> Tensor:
        width = policy.FP32_FUNCTION_ERROR * UNIT_ROUNDOFF
        return drawn(torch.rand, like.shape, like.device, self._generator).sub_(0.5).mul_(width)

    def _round_(self, wide_data: Tensor, halves: Sequence[NumberFormat]) -> Tensor:
        digits = min(each.digits for each in halves)
        # Near values that round alike would cancel exactly, and hide what a kernel in fp32 leaves of them.
        noise = 2 ** round(math.log2(policy.FP32_JITTER)) if self._grid != 1 else 1
        return round_on_grid_(wide_data, digits, self._grid, fp16_subnormals=FP16 in halves, noise=noise)

    def _shake_(self, wide_data: Tensor, roundoffs: float) -> Tensor:
        return round_on_grid_(wide_data, FP32.digits - round(math.log2(roundoffs)), self._fp32_grid)


def _fits(wide_data: Tensor, dtype: torch.dtype) -> bool:
    """An operand that is cast up and back down again loses nothing."""
    return torch.equal(wide_data.to(dtype).float(), wide_data)
