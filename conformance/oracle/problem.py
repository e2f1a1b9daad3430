"""The seeded inputs of one profile on one rank."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from conformance.api.op import Op, Operand, Profile
from conformance.oracle.precision import Precision

DIFFERENTIABLE = ("input", "parameter")
RANK_STRIDE = 10_000  # between the seeds of two ranks


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:3], "big")


@dataclass(frozen=True)
class Problem:
    op: Op
    profile: Profile
    precision: Precision
    operands: Mapping[str, Operand]  # rounded to the cell's dtypes
    seed: int
    loss_scale: float = 1.0  # a power of two
    repeated_upstream: bool = False  # the same along its first dimension, so that it can be an expanded tensor

    @classmethod
    def draw(cls, op: Op, profile: Profile, precision: Precision, seed: int, rank: int) -> "Problem":
        first_seed = derive_seed(seed, profile.name)
        own_seed = first_seed + RANK_STRIDE * rank
        operands = draw_operands(op, profile, own_seed)
        if rank and any(each.role in ("parameter", "buffer") for each in operands.values()):
            shared = draw_operands(op, profile, first_seed)
            operands |= {name: each for name, each in shared.items() if each.role in ("parameter", "buffer")}
        dtypes = {"A": precision.a, "B": precision.b}
        rounded = {
            name: replace(each, value=_round(each.value, dtypes[side(each)], precision.largest_operand))
            for name, each in operands.items()
        }
        return cls(op, profile, precision, rounded, own_seed)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: operand.value for name, operand in self.operands.items()}

    def named(self, *roles: str) -> list[str]:
        return [name for name, operand in self.operands.items() if operand.role in roles]

    def with_values(self, values: Mapping[str, Tensor]) -> "Problem":
        """The same problem with other values. A name that is new becomes a constant."""
        changed = {
            name: replace(self.operands.get(name, Operand(value, "constant")), value=value)
            for name, value in values.items()
        }
        return replace(self, operands={**self.operands, **changed})

    def upstream(self, output: str, shape: Sequence[int]) -> Tensor:
        """An output's upstream gradient, in fp32, and exact in every dtype that the output may have."""
        if (key := (output, tuple(shape))) not in self._upstreams:
            self._upstreams[key] = self._draw_upstream(*key)
        return self._upstreams[key]

    @cached_property
    def _upstreams(self) -> dict[tuple[str, tuple[int, ...]], Tensor]:
        return {}

    def _draw_upstream(self, output: str, shape: tuple[int, ...]) -> Tensor:
        noise = _noise(self.seed + upstream_offset(output), shape)
        # A scalar stays away from 0 and 1, which would hide a gradient that is dropped or ignored.
        gradient = noise + (self.profile.upstream_mean if shape else 1.5)
        if shape and self.repeated_upstream:
            gradient = gradient[:1].expand_as(gradient)
        gradient = gradient * self.profile.upstream_scale
        for dtype in self.precision.working:
            gradient = gradient.to(dtype)
        return gradient.float() * self.loss_scale


@lru_cache(maxsize=4)
def _noise(seed: int, shape: tuple[int, ...]) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator) if shape else torch.rand((), generator=generator)


def upstream_offset(output: str) -> int:
    return 2 + derive_seed(output) % (RANK_STRIDE - 2)


def draw_operands(op: Op, profile: Profile, seed: int) -> dict[str, Operand]:
    torch.default_generator.manual_seed(seed)
    return {
        name: each if isinstance(each, Operand) else Operand(each, "input" if each.is_floating_point() else "constant")
        for name, each in op.inputs(profile).items()
    }


def side(operand: Operand) -> str:
    return operand.dtype or ("B" if operand.role in ("parameter", "buffer") else "A")


def _round(value: Tensor, dtype: torch.dtype, largest: float) -> Tensor:
    """Finite values stay finite, so that fp32's most negative number stands for that of any dtype."""
    if not value.is_floating_point():
        return value
    if value.numel() and value.abs().max() <= largest:
        return value.to(dtype)
    return torch.where(value.isinf(), value, value.clamp(-largest, largest)).to(dtype)
