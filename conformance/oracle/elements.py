"""The floor of a single element. docs/method/oracle.md says why it needs more than that of a row."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance.oracle.marks import Exact, may_be_rounded
from conformance.oracle.operators import MATRIX_PRODUCTS, Traits
from conformance.oracle.problem import Problem, derive_seed
from conformance.oracle.reference import evaluate_widened
from conformance.oracle.rounding import shake
from conformance.oracle.totals import rounding_as_jitter
from conformance.oracle.widening import Widening
from conformance.spec.formats import PRODUCTS
from conformance.spec.precision import Precision


class _OnlyProducts(Widening):
    has_product = has_more = False

    def run(self, operator: Any, traits: Traits, args: list[Any], kwargs: dict[str, Any], live: bool) -> Any:
        addends: Sequence[Any] = {"add": args[1:2], "addmm": args[:1]}.get(traits.name, ())
        of_vectors = all(not isinstance(each, Tensor) or each.squeeze().dim() < 2 for each in addends)
        self.has_more |= not (traits.exact or (of_vectors and traits.name in {*MATRIX_PRODUCTS, "add"}))
        self.has_product |= traits.name in MATRIX_PRODUCTS
        return operator(*args, **kwargs)


class Disturbance(Exact):
    """Moves each operand and upstream gradient by one rounding."""

    def __init__(self, problem: Problem, nominal: Precision | None, *, multiplies_codes: bool) -> None:
        self._generator = torch.Generator().manual_seed(derive_seed(problem.seed, "elements"))
        products = problem.allowance.precision.products or ("fp8" if multiplies_codes else None)
        narrow = [PRODUCTS[products]] if products else []
        self._roundoffs = max(map(rounding_as_jitter, [*problem.allowance.working, *narrow]))
        # Each rank may store its own part of a product.
        may_round = narrow or problem.op.shards or any(may_be_rounded(problem, name) for name in problem.operands)
        self._spares_matrices = not may_round and _is_bare_product(problem, nominal)

    def jitter(self, value: Tensor) -> Tensor:
        is_spared = self._spares_matrices and sum(length > 1 for length in value.shape) > 1
        return shake(value, self._roundoffs, self._generator) if value.is_floating_point() and not is_spared else value

    def operand(self, name: str, value: Tensor) -> Tensor:
        return self.jitter(value)


def _is_bare_product(problem: Problem, nominal: Precision | None) -> bool:
    """A product of matrices, plus a bias. No sound kernel rounds on the way to that."""
    mode = _OnlyProducts(torch.float32, problem.allowance.device)
    evaluate_widened(replace(problem, backward=False), mode, nominal)
    return mode.has_product and not mode.has_more
