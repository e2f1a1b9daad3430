"""One cell of the matrix, a rank's place in it, and where its code lives."""

from dataclasses import dataclass

from conformance.spec.precision import Precision

STOCK = "torch"  # the name of stock PyTorch's kernels
SWEPT = "torch_opinfo"  # and of its operators in the sweep


@dataclass(frozen=True)
class Source:
    """Where code lives: `path.py`, `package.module`, or either with `:name`, seen from `folder`."""

    target: str
    folder: str
    place: str  # where the user named it, for error messages

    @property
    def module(self) -> str:
        return self.target.rpartition(":")[0] or self.target


@dataclass(frozen=True)
class Cell:
    op: str
    kernel: str
    dtype: str
    autocast: str
    device: str
    world_size: int

    @property
    def id(self) -> str:
        return f"{self.op}-{self.kernel}-{self.dtype}-{self.autocast}-{self.device}-{self.world_size}"

    @property
    def precision(self) -> Precision:
        return Precision.named(self.dtype, self.autocast)


@dataclass(frozen=True)
class Seat:
    """A rank's place in its group."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    ranks_per_machine: int = 1  # at the most
    machines: int = 1
