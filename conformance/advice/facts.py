"""What a worker knows of a failing cell that its advice needs."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Facts:
    case_file: str
    store_name: str  # what the reference calls its Store
    kernel_import: str
    stock: str | None  # the target of the op's stock kernel
    is_module: bool
    is_loss: bool
    settings: dict[str, Any]
    seed: int  # rank 0's
    rank_stride: int
    dtypes: dict[str, str]  # of the floating-point operands, as torch spells them
    roles: dict[str, str]
    held_as: dict[str, str]  # a parameter's or buffer's path in the kernel's module
    module_dtype: str
    autocast: str | None
    working: list[str]
    clamp: float | None  # set if an operand had to be brought into range
    upstream_offsets: dict[str, int]  # by output
    upstream_mean: float
    upstream_scale: float

    def named(self, *roles: str) -> list[str]:
        return [name for name, role in self.roles.items() if role in roles]
