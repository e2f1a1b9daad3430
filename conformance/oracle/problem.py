"""The seeded inputs of one profile on one rank."""

import copy
import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from conformance.oracle.allowance import Allowance
from conformance.oracle.place import Place
from conformance.oracle.random_tensors import HUGE, drawn
from conformance.oracle.rounding import fitted
from conformance.spec import policy
from conformance.spec.op import Op, Operand, Profile
from conformance.spec.precision import Precision
from conformance.spec.profiles import Limits

DIFFERENTIABLE = ("input", "parameter")
_INDEX_DTYPES = {torch.int32, torch.int64}  # PyTorch takes either
RANK_STRIDE = 10_000  # between the seeds of two ranks
OTHER_CALL = 2**25  # and between those of a problem and of `another`


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:3], "big")


@dataclass(frozen=True)
class Upstream:
    """How a problem's upstream gradients are drawn."""

    mean: float
    scale: float
    dtypes: tuple[torch.dtype, ...]  # in which they are exact
    repeated: bool
    loss_scale: float
    swings: bool
    is_sparse: bool  # as that of a likelihood with ignored labels is
    is_huge: bool  # the problem is
    device: str


@dataclass(frozen=True)
class Problem:
    op: Op
    profile: Profile
    allowance: Allowance
    operands: Mapping[str, Operand]  # rounded to the cell's dtypes
    seed: int
    loss_scale: float = 1.0  # a power of two
    backward: bool = True
    seed_offset: int = 1  # added to `seed` for the random numbers that the op itself draws
    repeated_upstream: bool = False  # the same along its first dimension, so that it can be an expanded tensor
    per_element: bool = False  # its floor is to be fit for single elements, which costs more
    draws: int = field(default_factory=lambda: policy.DRAWS)  # the imagined sound kernels behind its floor
    place: Place = field(default_factory=Place)  # where its tensors are
    _upstreams: dict[object, Tensor] = field(default_factory=dict)  # shared with the problems that are made from it

    @classmethod
    def draw(
        cls,
        op: Op,
        profile: Profile,
        precision: Precision,
        device: str,
        seed: int,
        rank: int = 0,
        place: Place | None = None,
    ) -> "Problem":
        place, profile = place or Place(), copy.copy(profile)
        profile.drawn_on = str(place.device)
        first_seed = derive_seed(seed, profile.name_of_its_values, *range(profile.redraw))
        own_seed = first_seed + RANK_STRIDE * rank
        operands = draw_operands(op, profile, own_seed)
        if rank and any(each.role in ("parameter", "buffer") for each in operands.values()):
            shared = draw_operands(op, profile, first_seed)
            operands |= {name: each for name, each in shared.items() if each.role in ("parameter", "buffer")}
        allowance = Allowance(precision, op.dtypes, device)
        return cls(op, profile, allowance, _rounded(op, operands, allowance, place), own_seed, place=place)

    def another(self) -> "Problem":
        """Other values of the same kind, such as the next layer or the next step would have."""
        op, seed = self.op, self.seed + OTHER_CALL
        if (values := op.other_values(self.tensors)) is not None:
            return replace(self.with_values(values), seed=seed)
        operands = _rounded(op, draw_operands(op, self.profile, seed), self.allowance, self.place)
        return replace(self, operands=operands, seed=seed)

    def reseeded(self, number: int) -> "Problem":
        """With other random numbers, also where an argument is their seed."""
        problem, profile = replace(self, seed_offset=self.seed_offset + number), copy.copy(self.profile)
        profile.settings = dict(profile.settings)
        for name in self.op.seeds:
            if name in self.tensors:
                problem = problem.with_values({name: self.tensors[name] + number * self.tensors[name].numel()})
            else:
                profile.settings[f"{name}.option"] = number
        return replace(problem, profile=profile)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: operand.value for name, operand in self.operands.items()}

    @cached_property
    def elements(self) -> int:
        return sum(each.numel() for each in self.tensors.values())

    @property
    def nbytes(self) -> int:
        """With upstream gradients that are as large."""
        return sum(each.nbytes for each in self.tensors.values()) + 4 * self.elements

    def named(self, *roles: str) -> list[str]:
        return [name for name, operand in self.operands.items() if operand.role in roles]

    @cached_property
    def differentiable(self) -> list[str]:
        return self.named(*DIFFERENTIABLE) if self.backward else []

    @property
    def writable(self) -> Collection[str]:
        """The operands that a kernel may update."""
        return self.op.writable(self.operands)

    def output_dtypes(self, output: str, reference: torch.dtype) -> set[torch.dtype]:
        """The legal ones, given the one that the reference gives. A buffer keeps its own."""
        if output in self.writable:
            return {self.tensors[output].dtype}
        if not reference.is_floating_point:
            return _INDEX_DTYPES if reference in _INDEX_DTYPES else {reference}
        if reference in self.op.dtypes_asked_for(self.profile):
            return {reference}
        if self.op.dtypes_follow_reference:
            return self.allowance.dtypes_beside(reference)
        return self.allowance.output_dtypes(self.tensors)

    def with_values(self, values: Mapping[str, Tensor]) -> "Problem":
        """The same problem with other values. A name that is new becomes a constant."""
        changed = {
            name: replace(self.operands.get(name, Operand(value, "constant")), value=value)
            for name, value in values.items()
        }
        return replace(self, operands={**self.operands, **changed})

    @property
    def upstream_recipe(self) -> Upstream:
        dtypes = tuple(each.dtype for each in self.allowance.working)
        mean, scale, swings = self.profile.upstream_mean, self.profile.upstream_scale, self.profile.upstream_swings
        is_sparse = "upstream.values" in self.profile.settings
        is_huge = any(each.numel() >= HUGE for each in self.tensors.values())
        return Upstream(
            mean,
            scale,
            dtypes,
            self.repeated_upstream,
            self.loss_scale,
            swings,
            is_sparse,
            is_huge,
            str(self.place.device),
        )

    def upstream(self, output: str, shape: Sequence[int]) -> Tensor:
        """An output's upstream gradient, in fp32, and exact in every dtype that the output may have."""
        if output == self.profile.settings.get("unused_output"):
            return torch.zeros(tuple(shape), device=self.place.device)
        if (key := (self.seed + upstream_offset(output), tuple(shape), self.upstream_recipe)) not in self._upstreams:
            self._upstreams[key] = draw_upstream(*key).to(self.place.device)
        return self._upstreams[key]


def draw_upstream(seed: int, shape: Sequence[int], recipe: Upstream) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    if not shape:  # a scalar stays away from 0 and 1, which would hide a gradient that is dropped or ignored
        gradient = torch.rand((), generator=generator) + 1.5
    elif recipe.is_huge:
        gradient = drawn(torch.randn, shape, torch.device(recipe.device), generator).add_(recipe.mean)
    else:
        gradient = torch.randn(shape, generator=generator) + recipe.mean
    if recipe.swings and max(shape, default=0) > 1024:  # the second and the last quarter change sign
        for quarter in gradient.tensor_split(4, shape.index(max(shape)))[1::2]:
            quarter.neg_()
    if recipe.is_sparse:
        is_kept = (
            torch.rand(shape, generator=generator)
            < torch.rand((*shape[:-1], 1)[: len(shape)], generator=generator) - 0.4
        )
        gradient = -gradient.abs() * (is_kept if is_kept.any() else ~is_kept).to(gradient)
    if recipe.repeated and shape:
        gradient = gradient[:1].expand_as(gradient).contiguous()
    if recipe.scale != 1:
        gradient = gradient * recipe.scale
    if len(recipe.dtypes) > 1:
        gradient = gradient.to(recipe.dtypes[0]).float()
    return gradient.copy_(gradient.to(recipe.dtypes[-1])).mul_(recipe.loss_scale)


def upstream_offset(output: str) -> int:
    return 2 + derive_seed(output) % (RANK_STRIDE - 2)


def draw_operands(op: Op, profile: Profile, seed: int) -> dict[str, Operand]:
    torch.default_generator.manual_seed(seed)
    return {
        name: each if isinstance(each, Operand) else Operand(each, "input" if each.is_floating_point() else "constant")
        for name, each in op.inputs(profile).items()
    }


def _rounded(op: Op, operands: dict[str, Operand], allowance: Allowance, place: Place) -> dict[str, Operand]:
    dtypes = {"A": allowance.precision.inputs.dtype, "B": allowance.precision.weights.dtype, "fp32": torch.float32}
    own = op.own_dtypes
    for name, each in operands.items():
        largest = None if name in own or each.dtype == "fp32" else allowance.largest_operand
        operands[name] = replace(
            each, value=fitted(each.value.to(place.device), own.get(name, dtypes[side(each)]), largest)
        )
    return operands


def side(operand: Operand) -> str:
    return operand.dtype or ("B" if operand.role in ("parameter", "buffer") else "A")


def has_b_operand(op: Op) -> bool:
    """Whether the op has A+B cells."""
    operands = draw_operands(op, Limits().fit(op, op.profiles[0]), seed=0)
    return any(side(operand) == "B" for operand in operands.values())
