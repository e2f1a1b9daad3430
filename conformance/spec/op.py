"""An op as a declarative record: its maths, its inputs and how its kernels are called."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, get_args

from conformance.errors import unknown
from conformance.spec import policy
from conformance.spec.dtype_rule import DtypeRule
from conformance.spec.severity import SEVERITIES, Severity, rank
from conformance.spec.size_rule import SizeRange, long_sizes
from conformance.spec.space import INVENTED, VARIED, Level, Space, When, spelled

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

    settings: they override the op's `sizes`, `options` and `data`, and are read back as attributes.
    finds: the fault that it is aimed at. A failure here, and not on the first profile, shows it as the likely cause.
    finds_in_backward: the likely cause if only gradients are wrong.
    upstream_mean, upstream_scale: the upstream gradient is normal around the first, times the second.
    upstream_swings: that mean changes sign along a long dimension, so that large partial sums cancel. It then runs
        only where a half dtype is in play.
    rerun: the checks that run the kernel again use it too, beside the first profile.
    may_be_refused: a kernel that raises on its sizes or options skips it.
    """

    redraw = 0  # how often its values have been thrown away
    drawn_on = "cpu"  # the device that its tensors are wanted on
    has_fp32_options = False  # as a kernel on a GPU gets them
    is_derived = False
    is_searched = False
    is_a_guess = False
    milder: Sequence[Mapping[str, Any]] = ()
    times_budget = 1.0  # the multiple of its budget from which an error fails
    unasked_gradients: Collection[str] = ()  # the operands that get a gradient, though the example asks for none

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

    @property
    def name_of_its_values(self) -> str:
        """Their seed depends on it."""
        return self.name

    @property
    def has_special_values(self) -> bool:
        """Whether the search has given some tensor other values."""
        return any(name.endswith((".values", ".case")) and it != VARIED for name, it in self.settings.items())

    @property
    def has_other_options(self) -> bool:
        """Whether the search has changed an option of a plain reference."""
        return any(name.endswith(".option") for name in self.settings)

    @property
    def asks_for_writes(self) -> bool:
        """Whether the search has turned on an option such as `inplace`."""
        return any(it is True and re.search(r"in_?place.*\.option", name) for name, it in self.settings.items())

    @property
    def invented(self) -> dict[str, Any]:
        """By argument, the tensor that the search gives for a None."""
        return {name.removesuffix(INVENTED): it for name, it in self.settings.items() if name.endswith(INVENTED)}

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
    A scale or a state may stay `fp32` in every cell. A tensor of float8 keeps its dtype anyway.
    """

    value: Tensor
    role: Literal["input", "parameter", "buffer", "constant"] = "input"
    dtype: Literal["A", "B", "fp32"] | None = None


class Findings:
    """What the suite may have found out about an op by watching its reference. These defaults claim nothing."""

    plain: Any = None  # the function or module that its kernels stand in for, if one was given
    dtypes_follow_reference: bool = False  # each result may have the reference's, in the place of a rule for all
    own_dtypes: Mapping[str, dtype] = MappingProxyType({})  # of the operands that keep theirs in every cell
    captured: Mapping[str, Sequence[Tensor]] = MappingProxyType({})  # what the reference uses for an operand
    unshared: Collection[str] = ()  # the reference's weights that the kernel holds in a form of its own
    random: int = 0  # how many of its operators draw random numbers
    seeds: Sequence[str] = ()  # the arguments that seed those
    has_lengths: bool = False  # an argument says how much of a tensor is in use
    masks_whole_rows: bool = False  # its first profile has a row of scores that all hold a number such as -1e9
    is_shrunk: bool = False  # its kernels were written for other sizes than any that it has
    few_rows: Mapping[str, int] = MappingProxyType({})  # smaller sizes at which the reference takes a large example
    gaps: Mapping[str, str] = MappingProxyType({})  # by check: what it cannot compare, so that nothing passes
    leads: Mapping[str, str] = MappingProxyType({})  # by topic: what may explain wrong values
    dropped: Mapping[str, str] = MappingProxyType({})  # the profiles that cannot be had, and why
    notes: Sequence[str] = ()
    to_allow_writes: str = "add inputs_untouched to skip_checks"


@dataclass(frozen=True, kw_only=True)
class Op(Findings):
    """An op file's `OP`. The op takes the file's name."""

    # `inputs(p)` draws the operands in fp32, by name, from torch's global generator. A bare tensor is an input, or a
    # constant if it is not floating-point. `p` is the profile, with the settings as its attributes.
    inputs: Callable[[Profile], Mapping[str, Tensor | Operand]]
    # `reference(p, [store], **operands)` is the maths, in whatever dtype its tensors have. It returns the output, or a
    # dict of outputs. An output that is named after a buffer is its new value.
    reference: Callable[..., Tensor | Mapping[str, Tensor]]
    # The first is the plain one. The op has cells such as `bf16+fp32` only if that has an operand on side B.
    profiles: Sequence[Profile]
    dtypes: DtypeRule = field(default_factory=DtypeRule)  # by default, the output has the input's
    # The default lengths. `supports` can limit these and the options.
    sizes: Mapping[str, int] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)  # the op's arguments
    data: Mapping[str, Any] = field(default_factory=dict)  # how values are drawn
    # `call_function(kernel, p, **operands)` calls a function kernel, and returns what `reference` does.
    call_function: Callable[..., Any] | None = None
    # `build_module(kernel, p)` builds a module kernel, whose parameters and buffers are then filled in by name.
    build_module: Callable[[Any, Profile], Any] | None = None
    # `call_module(module, p, **inputs)` calls it. By default it gets the inputs and constants in order.
    call_module: Callable[..., Any] | None = None
    stock: str | None = None  # package.module:name of the kernel that runs as `torch`
    # For a random op, `recover(p, run)` works out further keywords for `reference`, which has defaults for them.
    recover: Callable[[Profile, Run], Mapping[str, Tensor]] | None = None
    # Its own checks. Each returns a list of problems, or None where it does not apply.
    checks: Mapping[str, Callable[[Trial], Sequence[str] | None]] = field(default_factory=dict)
    # `small`, `typical` and `large`, each with the settings that it changes. The first setting of each counts the
    # batch. By default, the first profile is timed as `typical`.
    bench_sizes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    floor: Floor = "fused"  # it applies where the reference makes no `store` mark
    # For each size, `(shortest, longest)`, and optionally the settings that go with its long lengths. By default each
    # goes to 1,031, 8,195 and 66,001, as far as the op and the memory allow. `{}` adds no profiles.
    size_ranges: Mapping[str, SizeRange] | None = None
    everyday_data: Collection[str] = ()  # the settings in `data` that give ordinary values, whatever they are
    # for a sharded op: the dimension along which each operand or result is shared out
    shards: Mapping[str, int] = field(default_factory=dict)
    severities: Mapping[str, Severity] = field(default_factory=dict)  # by profile, in place of the rule's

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

    @property
    def shows_dtypes(self) -> bool:
        """Whether its reference sees the cell's dtypes and autocast."""
        return self.dtypes_follow_reference or self.floor == "stepwise"

    @property
    def needs_host(self) -> bool:
        """Its own code is promised the kernel's results on the CPU."""
        return bool(self.recover or self.checks or self.shards)

    def for_kernel(self, load: Callable[[], Any], device: str) -> Op:
        """The op through which that kernel is called on that device."""
        return self

    def is_module(self, kernel: Any) -> bool:
        while isinstance(kernel, functools.partial):
            kernel = kernel.func
        return self.build_module is not None and (self.call_function is None or isinstance(kernel, type))

    def call(
        self,
        kernel: Any,
        reach: Callable[[Any], Any],
        p: Profile,
        tensors: Mapping[str, Tensor],
        buffers: Sequence[str],
    ) -> Mapping[str, Any]:
        """The results of a kernel that it does not build. `reach` turns that into what is to be called."""
        assert self.call_function is not None
        return {**named(self.call_function(reach(kernel), p, **tensors)), **{n: tensors[n].clone() for n in buffers}}

    def lend(self, kernel: Any, tensors: Mapping[str, Tensor]) -> None:
        """The kernel goes on with the call that had these operands, after another one."""

    def writable(self, operands: Mapping[str, Operand]) -> Collection[str]:
        return [name for name, each in operands.items() if each.role == "buffer"]

    def free(self, operands: Mapping[str, Operand]) -> Collection[str]:
        """The operands that may hold any number."""
        return [name for name, each in operands.items() if each.role in ("input", "parameter")]

    def expandable(self, operands: Mapping[str, Operand]) -> Sequence[str]:
        """The inputs whose rows may all be the same."""
        return [name for name, each in operands.items() if each.role == "input"]

    def loose_weights(self, operands: Mapping[str, Operand]) -> Sequence[str]:
        """Those that a caller may lay out in any way. A module lays out its own."""
        return [name for name, each in operands.items() if each.role == "parameter" and self.call_function]

    def batch(self, p: Profile, operands: Mapping[str, Operand], *, is_asked_for: bool) -> tuple[int, list[str]]:
        """The number of rows, if they may be regrouped, and the operands that may have them."""
        if not self.sizes or self.recover or not (self.size_ranges or is_asked_for):  # it may pass its sizes on
            return 0, []
        rows = p.settings[next(iter(next(iter(self.bench_sizes.values()), self.sizes)))]
        return rows, [name for name, each in operands.items() if each.role in ("input", "constant")]

    def other_values(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor] | None:
        """For another call. None if another seed gives such."""
        return None

    def outside_domain(self, tensors: Mapping[str, Tensor]) -> Mapping[str, str]:
        """By argument, the range of its example that it has left."""
        return {}

    def space(self) -> Space | None:
        """What the search may vary. None if its profiles show that."""
        return None

    def results_with_nan(self) -> Collection[tuple[str, str]]:
        """The outputs and gradients that have some on the first profile, and so may on a derived one."""
        return ()

    def may_hold_garbage(self, operands: Mapping[str, Operand]) -> Sequence[str]:
        """Where the reference does not read them."""
        return [name for name, each in operands.items() if each.role == "input"]

    def written(self, operands: Mapping[str, Operand]) -> Collection[str]:
        """The operands that are there to hold a result."""
        return ()

    def dtypes_asked_for(self, profile: Profile) -> Collection[dtype]:
        """By an option. A result that has one in the reference must have it."""
        return ()

    def control(self) -> Any:
        """A copy of `plain`, as a kernel of its own."""
        return None

    def differs_by_rank(self, profile: Profile) -> bool:
        """On the heavy profiles all ranks get the same data, so that they can share one reference."""
        return self.is_light(profile) and not self.shards

    def is_light(self, profile: Profile) -> bool:
        return profile.rerun or not (profile.may_be_refused or self._is_heavy(profile))

    def volume(self, profile: Profile) -> int:
        """The product of its sizes."""
        return int(math.prod(profile.settings.get(size, usual) for size, usual in self.sizes.items()))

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
        return self._reaches(profile, _LONG) and self.volume(profile) >= _MANY


def named(returned: Any) -> Mapping[str, Any]:
    return returned if isinstance(returned, Mapping) else {"output": returned}


def _is_mild(setting: str, value: Any, usual: Any) -> bool:
    if not (isinstance(value, int | float) and isinstance(usual, int | float)):
        return False
    return abs(value - usual) <= 1 if setting == "mean" else setting == "std" and usual / 4 <= value <= 4 * usual


class DerivedProfile(Profile):
    """One that the suite made up, so that neither the reference nor the kernel need accept it.

    If its results do not fit the cell's dtypes, each of the `milder` settings is tried in its place.
    """

    is_derived = True

    def __init__(self, name: str, *, milder: Sequence[Mapping[str, Any]] = (), **fields: Any) -> None:
        super().__init__(name, may_be_refused=True, **fields)
        self.milder = milder


class SearchedProfile(DerivedProfile):
    """An input of the search. It must be clearly wrong to fail, since it is one of so many."""

    is_searched = True

    def __init__(self, base: Mapping[str, Any], levels: Sequence[Level]) -> None:
        levels = sorted(levels, key=str)
        super().__init__(
            spelled(levels), **{**base, **{key: it for each in levels for key, it in each.settings.items()}}
        )
        self.is_a_guess = any(each.is_a_guess for each in levels)
        self._values = spelled(each for each in levels if not each.is_of_the_call)
        # Equal values round alike, so their errors add up where the floor has them cancel.
        repeats = any(each.repeats_values for each in levels)
        self.times_budget = policy.CLEARLY_WORSE * (policy.OTHER_VALUES if repeats else 1)
        self.unasked_gradients = [key.removesuffix(".grad") for key in self.settings if key.endswith(".grad")]
        rarest = SEVERITIES[max((rank(each.severity) for each in levels), default=0)]
        self.needs = When(self.name, [each.words for each in levels], rarest)

    @property
    def name_of_its_values(self) -> str:
        return self._values


class OtherProblem(DerivedProfile):
    """The first profile of another op, which is made only when it is needed: a shrunk problem at its real size."""

    def __init__(self, name: str, op: Callable[[], Op]) -> None:
        super().__init__(name, finds="a path that only the size that it was written for takes")
        self.op = op
