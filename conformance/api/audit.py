"""The whole-model audit, as users call it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from conformance.errors import one_of
from conformance.spec.budget import DEFAULT_BUDGET
from conformance.spec.precision import DEFAULT_RECIPE, NAMED

if TYPE_CHECKING:
    from torch import Tensor, nn

    from conformance.auditing.result import Audit


def audit(
    model: nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss_fn: Callable[[Any], Tensor] | None = None,
    recipe: str = DEFAULT_RECIPE,
    budget: float = DEFAULT_BUDGET,
    search: bool = True,
    seed: int = 0,
) -> Audit:
    """Find where `model(*args, **kwargs)` goes wrong under `recipe`, and which modules to keep in fp32.

    `loss_fn` takes the model's output. `budget` is the relative error allowed in the outputs and in the gradients.
    The model, its gradients and buffers, and the random generators are left as they were.

    Print the result, call its `write(folder)`, or in a test its `assert_ok()`. docs/audit.md lists its fields.
    """
    from conformance.auditing.auditor import audit_step
    from conformance.auditing.step import checked_step

    if isinstance(budget, bool) or not isinstance(budget, int | float) or not 0 < budget < math.inf:
        raise ValueError(f"budget must be a relative error above 0, such as 0.05; got {budget!r}")
    if not isinstance(seed, int):
        raise ValueError(f"seed must be a whole number; got {seed!r}")
    return audit_step(checked_step(model, args, kwargs, loss_fn), one_of("recipe", NAMED, recipe), budget, search, seed)
