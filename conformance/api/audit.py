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

    Print the result, call its `write(folder)`, or in a test its `assert_ok()`. Its attributes are the fields of
    audit.json. The model, its gradients and buffers, and the random generators are left as they were.

    args, kwargs: the model's inputs, on its device. An `args` that is no tuple or list is the only argument.
    loss_fn: from the model's output to the loss. Without it, the audit uses the output's `loss`, a scalar output, or
        else a random projection of all outputs, with which the figures for underflow mean little.
    recipe: how the model runs. The default is "autocast-bf16".
    budget: the relative error allowed in the worst output, and in all gradients as one vector. The default is 0.05.
    search: whether to look for what to keep in fp32, when the budget is exceeded or a tensor's rounding is accused.
    seed: of dropout.
    """
    from conformance.auditing.auditor import audit_step
    from conformance.auditing.step import checked_step

    if isinstance(budget, bool) or not isinstance(budget, int | float) or not 0 < budget < math.inf:
        raise ValueError(f"budget must be a relative error above 0, such as 0.05; got {budget!r}")
    if not isinstance(seed, int):
        raise ValueError(f"seed must be a whole number; got {seed!r}")
    return audit_step(checked_step(model, args, kwargs, loss_fn), one_of("recipe", NAMED, recipe), budget, search, seed)
