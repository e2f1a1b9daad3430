"""What the suite hands to a case module's functions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

    from conformance.spec.op import Profile

Value = TypeVar("Value")


class Store(Protocol):
    """Marks, inside a reference, where a sound kernel may lose precision. Only the floor's draws act on it."""

    def __call__(self, value: Tensor) -> Tensor:
        """`value` and its gradient may be rounded to the working precision here."""

    def fp32(self, value: Tensor) -> Tensor:
        """`value` may be off by a few fp32 roundings here, and is never rounded to half."""

    def log_space(self, value: Tensor) -> Tensor:
        """Results are exponentials of sums as large as `value`, so its absolute error becomes their relative one."""


class Run(Protocol):
    """One forward and backward pass of the kernel. All tensors are on the CPU."""

    @property
    def inputs(self) -> Mapping[str, Tensor]: ...

    @property
    def outputs(self) -> Mapping[str, Tensor]: ...

    @property
    def gradients(self) -> Mapping[str, Tensor]: ...


class Trial(Protocol):
    """One profile of one cell on one rank, as an op's own check sees it.

    Every rank must make the same calls to `run`, `refuses` and `gather`, in the same order.
    """

    @property
    def profile(self) -> Profile: ...

    @property
    def rank(self) -> int: ...

    @property
    def first(self) -> Run:
        """The run that `forward` and `backward` judged."""

    def run(self, **replaced: Tensor) -> Run:
        """Run the kernel again, with some operands replaced. If it raises, the check fails."""

    def refuses(self, **replaced: Tensor) -> bool:
        """Whether the kernel's forward pass raises on these operands."""

    def gather(self, value: Value) -> list[Value]:
        """Every rank's `value`, in rank order."""
