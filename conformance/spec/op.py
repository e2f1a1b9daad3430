"""An op as a declarative record: its maths, its inputs and how its kernels are called."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, get_args

from conformance.errors import unknown
from conformance.spec.dtype_rule import DtypeRule
from conformance.spec.severity import SEVERITIES, Severity
from conformance.spec.size_rule import SizeRange, long_sizes

if TYPE_CHECKING:
    from torch import Tensor, dtype

    from conformance.spec.protocols import Run, Trial

BENCH_SIZES = ("small", "typical", "large")
Floor = Literal["fused", "stepwise"]
_LONG = 512
_ORDINARY, _BLOCK = 2048, 128  # an everyday profile's sizes are below the first; if it may be refused, the second
_MANY = 2**15  # the product of a profile's sizes


class Profile:
    """A named input aimed at one way of going wrong.

    `settings` override the op's `sizes`, `options` and `data`, and are read back as attributes. `finds` names the
    likely cause when values are wrong here but right on the op's first profile, and `finds_in_backward` the one when
    only gradients are. The upstream gradient is normal around `upstream_mean`, times `upstream_scale`. With
    `upstream_swings`, that mean changes sign along a long dimension, so that large partial sums cancel; such a profile
    runs only where a half dtype is in play. The checks that run the kernel again in other ways use the first profile
    and those marked `rerun`. With `may_be_refused`, a kernel that raises on its sizes or options skips it.
    """

    redraw = 0  # how often its values have been thrown away

    def __init__(
        self,
        name: str,
        *,
        finds: str = "",
        finds_in_backward: str = "",
        upstream_mean: float = 0.0,
        upstream_scale: float = 1.0,
        upstream_swings: bool = False,
        rerun: bool = False,
        may_be_refused: bool = False,
        **settings: Any,
    ) -> None:
        self.name = name
        self.finds = finds
        self.finds_in_backward = finds_in_backward
        self.upstream_mean = upstream_mean
        self.upstream_scale = upstream_scale
        self.upstream_swings = upstream_swings
        self.rerun = rerun
        self.may_be_refused = may_be_refused
        self.settings = settings

    def __getattr__(self, setting: str) -> Any:
        try:
            return vars(self)["settings"][setting]
        except KeyError:
            raise AttributeError(f"the op declares no size, option or data setting {setting!r}") from None


@dataclass(frozen=True)
class Operand:
    """A tensor that the kernel gets, in fp32; the suite rounds it to the cell's dtype.

    An `input` differs between ranks and has a gradient. A `parameter` is the same on all ranks and its gradient is
    reduced. A `buffer` is a module's running state. A `constant` (lengths, labels, a mask) has no gradient.
    `dtype` picks a side of the cell's A+B; it defaults to B for parameters and buffers, and to A otherwise.
    """

    value: Tensor
    role: Literal["input", "parameter", "buffer", "constant"] = "input"
    dtype: Literal["A", "B"] | None = None


@dataclass(frozen=True, kw_only=True)
class Op:
    """A case module's `OP`. The op takes the module's name. docs/own-op.md describes each field."""

    inputs: Callable[[Profile], Mapping[str, Tensor | Operand]]
    reference: Callable[..., Tensor | Mapping[str, Tensor]]
    profiles: Sequence[Profile]
    dtypes: DtypeRule = field(default_factory=DtypeRule)
    sizes: Mapping[str, int] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    data: Mapping[str, Any] = field(default_factory=dict)
    call_function: Callable[..., Any] | None = None
    build_module: Callable[[Any, Profile], Any] | None = None
    call_module: Callable[..., Any] | None = None
    stock: str | None = None
    recover: Callable[[Profile, Run], Mapping[str, Tensor]] | None = None
    checks: Mapping[str, Callable[[Trial], Sequence[str] | None]] = field(default_factory=dict)
    bench_sizes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    floor: Floor = "fused"
    size_ranges: Mapping[str, SizeRange] | None = None
    everyday_data: Collection[str] = ()
    shards: Mapping[str, int] = field(default_factory=dict)
    severities: Mapping[str, Severity] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, (shortest, longest, *_) in (self.size_ranges or {}).items():
            if name not in self.sizes:
                raise ValueError(f"size_ranges: {unknown('size', name, self.sizes)}")
            if not 0 < shortest <= longest:
                raise ValueError(f"size_ranges[{name!r}] must be (shortest, longest); got ({shortest}, {longest})")
        made = long_sizes(self.sizes, self.size_ranges or {}, {each.name: each.settings for each in self.profiles})
        more = [Profile(name, finds=finds, may_be_refused=True, **settings) for name, finds, settings in made]
        object.__setattr__(self, "profiles", [*self.profiles, *more] if self.profiles else [])
        for name in self.everyday_data:
            if name not in self.data:
                raise ValueError(f"everyday_data: {unknown('data setting', name, self.data)}")
        if self.floor not in get_args(Floor):
            raise ValueError(unknown("floor", self.floor, get_args(Floor)))
        if self.call_function is None and self.build_module is None:
            raise ValueError("an Op needs call_function or build_module")
        names = [profile.name for profile in self.profiles]
        if not names or len(set(names)) < len(names):
            raise ValueError(f"an Op needs at least one profile, each with its own name; got {names}")
        for name, severity in self.severities.items():
            if name not in names:
                raise ValueError(f"severities: {unknown('profile', name, names)}")
            if severity not in SEVERITIES:
                raise ValueError(f"severities[{name!r}]: {unknown('severity', severity, SEVERITIES)}")
        declared = [*self.sizes, *self.options, *self.data]
        for profile in self.profiles:
            for setting in profile.settings:
                if setting not in declared:
                    raise ValueError(f"profile {profile.name!r}: {unknown('setting', setting, declared)}")
        for size, settings in self.bench_sizes.items():
            if size not in BENCH_SIZES:
                raise ValueError(f"bench_sizes: {unknown('size', size, BENCH_SIZES)}")
            for index, setting in enumerate(settings):
                if setting not in declared:
                    raise ValueError(f"bench_sizes[{size!r}]: {unknown('setting', setting, declared)}")
                if index == 0 and setting not in self.sizes:
                    raise ValueError(f"bench_sizes[{size!r}] must start with the size that counts the batch")

    @property
    def is_optimizer(self) -> bool:
        return str(self.stock).startswith("torch.optim")

    def differs_by_rank(self, profile: Profile) -> bool:
        """On the heavy profiles all ranks get the same data, so that they can share one reference."""
        return self.is_light(profile) and not self.shards

    def is_light(self, profile: Profile) -> bool:
        return profile.rerun or not (profile.may_be_refused or self._is_heavy(profile))

    def is_everyday(self, profile: Profile) -> bool:
        """Whether it has ordinary values at ordinary sizes. The first profile counts as such."""
        return not (self._special_data(profile) or self._is_large(profile))

    def severity_of(self, profile: Profile) -> Severity:
        """That of a fault which shows on it."""
        if profile.name in self.severities:
            return self.severities[profile.name]
        if profile.upstream_swings or not all(_is_mild(*each) for each in self._special_data(profile)):
            return "extreme"
        return "at_scale" if self._is_large(profile) else "everyday"

    def _special_data(self, profile: Profile) -> list[tuple[str, Any, Any]]:
        """Each setting that makes other values than the first profile has, with its value here and there."""
        first = {**self.data, **self.profiles[0].settings}
        given = ((name, profile.settings.get(name, first[name]), first[name]) for name in self.data)
        return [each for each in given if each[0] not in self.everyday_data and each[1] != each[2]]

    def _is_large(self, profile: Profile) -> bool:
        if isinstance(profile, OtherProblem):
            return True
        is_large = self._is_heavy(profile) or self._reaches(profile, _BLOCK if profile.may_be_refused else _ORDINARY)
        return is_large and profile.name != self.profiles[0].name

    def _reaches(self, profile: Profile, length: int) -> bool:
        return any(profile.settings.get(size, 0) >= max(length, 2 * usual) for size, usual in self.sizes.items())

    def _is_heavy(self, profile: Profile) -> bool:
        product = math.prod(profile.settings.get(size, usual) for size, usual in self.sizes.items())
        return self._reaches(profile, _LONG) and product >= _MANY


def _is_mild(setting: str, value: Any, usual: Any) -> bool:
    if not (isinstance(value, int | float) and isinstance(usual, int | float)):
        return False
    return abs(value - usual) <= 1 if setting == "mean" else setting == "std" and usual / 4 <= value <= 4 * usual


class DerivedProfile(Profile):
    """One that the suite made up, so that neither the reference nor the kernel need accept it.

    If its results do not fit the cell's dtypes, each of the `milder` settings is tried in its place.
    """

    def __init__(self, name: str, *, milder: Sequence[Mapping[str, Any]] = (), **fields: Any) -> None:
        super().__init__(name, may_be_refused=True, **fields)
        self.milder = milder


class OtherProblem(DerivedProfile):
    """The first profile of another op, which is made only when it is needed: a shrunk problem at its real size."""

    def __init__(self, name: str, op: Callable[[], Op]) -> None:
        super().__init__(name, finds="a path that only the size that it was written for takes")
        self.op = op


@dataclass(frozen=True, kw_only=True)
class DerivedOp(Op):
    """An op that the suite made from a plain reference and an example. Its results have the reference's dtypes."""

    # Takes the kernel, a function that turns it into what is to be called, the profile, and the operands.
    call_kernel: Callable[[Any, Callable[[Any], Any], Profile, Mapping[str, Tensor]], Mapping[str, Any]]
    lend: Callable[[Any, Mapping[str, Tensor]], object]  # has a kernel's module hold these operands again
    plain: Any  # the reference as it was given
    control: Callable[[], Any]  # gives a copy of it, as a kernel of its own
    for_kernel: Callable[[Any, str], DerivedOp]  # derives it again, to call that kernel on that device
    outside_domain: Callable[[Mapping[str, Tensor]], Mapping[str, str]]  # by argument, the example's range that it left
    other_values: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]  # for some operands, in another call
    free: Collection[str] = ()  # the operands that may hold any number
    batched: Collection[str] = ()  # those whose first dimension may be a batch
    own_dtypes: Mapping[str, dtype] = field(default_factory=dict)  # of the operands that keep theirs in every cell
    in_place: Collection[str] = ()  # the operands that a kernel may write to
    structured: Collection[str] = ()  # the operands whose values must not be changed
    captured: Mapping[str, Sequence[Tensor]] = field(default_factory=dict)  # what the reference uses for an operand
    random: bool = False
    is_shrunk: bool = False  # its kernels were written for other sizes than any that it has
    gaps: Mapping[str, str] = field(default_factory=dict)  # by check: what it cannot compare, so that nothing passes
    leads: Mapping[str, str] = field(default_factory=dict)  # by topic: what may explain wrong values
    dropped: Mapping[str, str] = field(default_factory=dict)  # the profiles that cannot be had, and why
    notes: Sequence[str] = ()
