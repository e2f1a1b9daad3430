"""Which dtypes an op may return, as data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from conformance.errors import unknown

Policy = Literal["input", "lower", "fp32", "promote"]


@dataclass(frozen=True, kw_only=True)
class DtypeRule:
    """The input's dtype is always a legal result; this says what else is.

    `autocast` gives PyTorch's policy per device: `input` (left alone; the default), `lower` (runs in the autocast
    dtype), `fp32`, or `promote` (products run in the autocast dtype, then mix with wider tensors). A `loss` may
    always be fp32. `promotes_with` names the operands whose dtype the result may be promoted to.
    """

    autocast: Mapping[str, Policy] = field(default_factory=dict)
    loss: bool = False
    promotes_with: tuple[str, ...] = ()

    def policy_on(self, device: str) -> Policy:
        """The lists of a device that is not named, such as XPU's, are modelled on CUDA's."""
        return self.autocast.get(device, self.autocast.get("cuda", "input"))

    def __post_init__(self) -> None:
        for policy in self.autocast.values():
            if policy not in get_args(Policy):
                raise ValueError(unknown("autocast policy", policy, get_args(Policy)))
